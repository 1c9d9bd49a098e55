"""The choices made for GPUs, on a machine that only claims to have them."""

import copy
import re

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from dino_extend import DinoDataModule, DinoExtendError, DinoModule
from dino_extend.core.devices import warn_once
from dino_extend.spec import TrainSpec
from dino_extend.training import trainer
from dino_extend.training.hardware import SyncedNorms, check_trainer_precision, choose_precision, device_arguments
from tests.training.runs import write_experiment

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


def claim_card(monkeypatch, name, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)


@pytest.mark.parametrize(
    ("names", "capability", "expected"),
    [
        (["GeForce GTX 1080 Ti"], (6, 1), "fp32"),
        (["Tesla V100-SXM2-16GB"], (7, 0), "fp16"),
        (["NVIDIA GeForce RTX 2080", "Tesla T4", "Quadro RTX 4000", "NVIDIA T4G", "NVIDIA TITAN RTX"], (7, 5), "fp16"),
        (["NVIDIA GeForce GTX 1660 SUPER", "GeForce GTX 1650 Ti with Max-Q Design", "GeForce MX450"], (7, 5), "fp32"),
        (["Quadro T2000", "NVIDIA T1000 8GB", "NVIDIA T400", "NVIDIA T550 Laptop GPU"], (7, 5), "fp32"),
        (["NVIDIA RTX A2000"], (8, 6), "bf16"),
    ],
)
def test_auto_precision(monkeypatch, names, capability, expected):
    for name in names:
        claim_card(monkeypatch, name, capability)
        assert choose_precision("auto", GPU) == expected, name


@pytest.mark.parametrize(
    ("name", "precision", "advice"),
    [
        ("RTX 2080", "bf16-mixed", ["16-mixed"]),
        ("RTX 2080", "16-mixed", []),
        ("GTX 1650", "16-mixed", ["32-true"]),
        ("GTX 1650", "bf16-mixed", ["32-true"]),
    ],
)
def test_a_users_trainer_is_told_which_precision_suits_the_card(monkeypatch, capsys, name, precision, advice):
    claim_card(monkeypatch, name, (7, 5))
    warn_once.cache_clear()
    check_trainer_precision(precision, GPU)
    assert re.findall(r'precision="(.*)"', capsys.readouterr().err) == advice


@pytest.mark.parametrize(
    ("instructions", "expected"), [("avx2", "fp32"), ("avx512_bf16", "bf16"), ("amx_bf16", "bf16")]
)
def test_auto_precision_on_a_cpu(monkeypatch, instructions, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, instructions: True})
    assert [choose_precision(asked, torch.device("cpu")) for asked in ("auto", "fp32")] == [expected, "fp32"]


def test_emulated_bf16_is_refused(monkeypatch):
    claim_card(monkeypatch, "RTX 2070", (7, 5))
    with pytest.raises(DinoExtendError, match="which the RTX 2070 lacks"):
        choose_precision("bf16", GPU)


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_each_kind_of_norm_computes_as_before_and_comes_back_with_what_it_learnt():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm2d(3).eval(), nn.Sequential(BatchNormAct2d(3)), Doubling(3))
    untouched, sync, images = copy.deepcopy(model).double(), SyncedNorms(), torch.randn(2, 3, 4, 4).double()
    sync.apply(model).double()  # like a move to a GPU, this replaces the statistics
    assert [isinstance(norm, nn.SyncBatchNorm) for norm in (model[0], model[1][0], model[2])] == [True, True, False]
    torch.testing.assert_close(model(images), untouched(images))
    sync.revert(model)
    assert [(type(part), part.training) for part in model.modules()] == [
        (type(part), part.training) for part in untouched.modules()
    ]
    torch.testing.assert_close(model.state_dict(), untouched.state_dict())


def test_a_hooked_norm_keeps_its_hook():
    model, seen = nn.Sequential(nn.BatchNorm2d(3)), []
    model[0].register_forward_hook(lambda *_: seen.append(True))
    SyncedNorms().apply(model)(torch.randn(2, 3, 4, 4))
    assert seen


def test_several_gpus_use_it(tmp_path, monkeypatch):
    several = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "sync_batchnorm": True}
    monkeypatch.setattr(trainer, "device_arguments", lambda _: several)
    built = trainer.build_trainer(DinoModule(DinoDataModule(write_experiment(tmp_path))), tmp_path, [])
    assert isinstance(built._accelerator_connector._layer_sync, SyncedNorms)
