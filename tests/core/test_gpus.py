"""Machines with a GPU that PyTorch cannot use. Their nvidia-smi is a script, and their PCI bus a folder."""

import pytest
import torch

from dino_extend import DinoExtendError, load
from dino_extend.core import devices, gpus
from dino_extend.core.devices import half_precision, pick_device
from dino_extend.spec import TrainSpec
from dino_extend.toy import DETECTOR
from dino_extend.training.hardware import device_arguments
from tests.fake_gpu import fake_gpu

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
NO_DRIVER = "Found no NVIDIA driver on your system."
PASCAL, TURING = ("GTX 1080", (6, 1)), ("RTX 2080", (7, 5))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(*, cuda="13.0", smi=None, on_bus=False, refusal=NO_DRIVER, seen=(), built=CU130):
        """`smi` is a card's name, driver and capability, or nvidia-smi's complaint. PyTorch sees the cards `seen`."""
        if smi:
            answer = f'echo "{smi}"; exit 9'
            if isinstance(smi, tuple):
                answer = 'case $1 in *name*) echo "{}, {}";; *) echo "{}";; esac'.format(*smi)
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        (device := tmp_path / "bus" / "0000:01:00.0").mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n" if on_bus else "0x8086\n")
        (device / "class").write_text("0x030000\n")

        def init():
            raise RuntimeError(refusal) if cuda else AssertionError("Torch not compiled with CUDA enabled")

        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpus, "PCI_DEVICES", device.parent)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "_lazy_init", init)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(seen))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(seen))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: seen[index][0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: seen[index][1])

    devices.warn_once.cache_clear()
    return make


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"smi": ("RTX 2080", "535.183.01", "7.5"), "refusal": TOO_OLD}, "needs driver 580", "whl/cu126"),
        ({"refusal": TOO_OLD}, "needs driver 580", 'use it, run: pip install --force-reinstall "torch<2.15"'),
        ({"smi": ("Tesla T4", "470.82", "not a valid field")}, "too old", "install driver 525 or later"),
        ({"smi": ("RTX 5090", "570.86", "12.0")}, "too old", "install driver 580 or later"),
        ({"smi": ("RTX 4090", "580.65", "8.9"), "cuda": None}, "CPU-only build", "whl/cu130"),
        ({"smi": ("GTX 1080", "580.65", "6.1"), "cuda": None}, "CPU-only build", "whl/cu126"),
        ({"on_bus": True, "cuda": None}, "CPU-only build", "install driver 525 or later"),
        ({"on_bus": True}, "no driver", "--gpus all"),
        ({"smi": "Failed to initialize NVML: Driver/library version mismatch"}, "version mismatch", "Restart"),
        ({"smi": ("RTX 2080", "580.65", "7.5"), "refusal": "CUDA unknown error"}, "unknown error", "restart"),
        ({"seen": [PASCAL]}, "no kernels for the GTX 1080, which is sm_61", "whl/cu126"),
        ({"seen": [("Tesla V100", (7, 0))]}, "sm_70", "whl/cu126"),
        ({"seen": [("RTX 5090", (12, 0))], "built": CU126}, "sm_120", "whl/cu130"),
        ({"seen": [("Tesla K80", (3, 7))]}, "sm_37", "so old a GPU"),
    ],
)
def test_the_cpu_is_taken_with_the_cause_and_the_remedy_said_once(machine, capsys, settings, cause, remedy):
    machine(**settings)
    assert pick_device().type == device_arguments(TrainSpec())["accelerator"] == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning: Running on the CPU.") and cause in line and remedy in line


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (10, 3), (13, 0)])
def test_kernels_serve_later_cards_of_their_generation_and_ptx_serves_all_later_ones(machine, capsys, capability):
    machine(seen=[("A card", capability)])
    assert pick_device() == torch.device("cuda", 0) and not capsys.readouterr().err


@pytest.mark.parametrize("settings", [{}, {"cuda": None}, {"smi": "No devices were found"}])
def test_a_machine_without_a_card_hears_nothing(machine, capsys, settings):
    machine(**settings)
    assert pick_device().type == "cpu" and not capsys.readouterr().err


def test_nor_does_a_user_who_chose_the_cpu(machine, monkeypatch, capsys):
    machine(on_bus=True)
    assert device_arguments(TrainSpec(num_gpus=0))["accelerator"] == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device().type == "cpu" and not capsys.readouterr().err


def test_a_usable_card_beside_the_chosen_one_is_named(machine):
    machine(seen=[PASCAL, TURING])
    assert pick_device([1]) == torch.device("cuda", 1)
    with pytest.raises(DinoExtendError, match=r"GPU 0 cannot be used. Choose from \[1\]"):
        device_arguments(TrainSpec(num_gpus=2))


def test_a_move_to_a_gpu_that_pytorch_does_not_see_is_explained(machine):
    machine(smi=("RTX 2080", "535.183.01", "7.5"), refusal=TOO_OLD)
    with pytest.raises(DinoExtendError, match=r"needs driver 580.*cu126"):
        load(DETECTOR).cuda()


def test_a_move_to_a_gpu_without_kernels_is_refused(monkeypatch):
    model = load(DETECTOR)
    with fake_gpu(*PASCAL, built=CU130) as gpu, pytest.raises(DinoExtendError, match=r"no kernels.*cu126"):
        model.to(gpu)


@pytest.mark.parametrize(("name", "dtype"), [("RTX 2080", torch.float16), ("GTX 1660 Ti", torch.float32)])
def test_half_needs_tensor_cores(name, dtype):
    with fake_gpu(name) as gpu, half_precision(gpu):
        assert (torch.ones(2, 2, device=gpu) @ torch.ones(2, 2, device=gpu)).dtype == dtype
