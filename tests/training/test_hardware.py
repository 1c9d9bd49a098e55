"""The choices made for GPUs, on a machine that only claims to have them."""

import pytest
import torch

from dino_extend import DinoExtendError
from dino_extend.spec import TrainSpec
from dino_extend.training.hardware import choose_precision, device_arguments

GPU = torch.device("cuda", 0)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("keys", "environment", "expected"),
    [
        ({}, {}, ([0], 1, False)),
        ({"gpu_ids": [3]}, {}, ([3], 1, False)),
        ({"num_gpus": 2}, {}, ([0, 1], 1, True)),
        ({"gpu_ids": [1, 3], "num_nodes": 2}, {}, ([1, 3], 2, True)),
        ({}, {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "6"}, ([0, 1], 3, True)),
        ({}, {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "job"}, ([0, 1, 2, 3], 2, True)),
    ],
)
def test_devices(four_gpus, monkeypatch, keys, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    arguments = device_arguments(TrainSpec(**keys))
    assert (arguments["devices"], arguments["num_nodes"], arguments["sync_batchnorm"]) == expected


def test_too_many_gpus(four_gpus):
    with pytest.raises(DinoExtendError, match="GPU 7, which is not here"):
        device_arguments(TrainSpec(num_gpus=8))


def test_without_a_gpu_one_process_trains(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = device_arguments(TrainSpec(num_gpus=2))
    assert (arguments["accelerator"], arguments["devices"]) == ("cpu", 1)
    assert "there is no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_auto_precision(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", GPU) == expected


@pytest.mark.parametrize(
    ("instructions", "expected"), [("avx2", "fp32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")]
)
def test_auto_precision_on_a_cpu(monkeypatch, instructions, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, instructions: True})
    assert [choose_precision(asked, torch.device("cpu")) for asked in ("auto", "fp32")] == [expected, "fp32"]


def test_emulated_bf16_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 2070")
    with pytest.raises(DinoExtendError, match="which the RTX 2070 lacks"):
        choose_precision("bf16", GPU)
