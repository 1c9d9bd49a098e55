"""The devices and the precision that a spec asks for, as arguments of Lightning's Trainer."""

import os
from typing import Any

import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import SLURMEnvironment

from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.spec import TrainSpec

FIRST_WITH_FP16, FIRST_WITH_BF16 = (7, 0), (8, 0)  # CUDA capabilities; earlier GPUs only emulate them
BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16")
FIRST_LOSS_SCALE = 2.0**8  # from PyTorch's 2 ** 16, a short run would lose its first steps to overflows


def device_arguments(train: TrainSpec) -> dict[str, Any]:
    launched, nodes = _launched() or (0, train.num_nodes)
    devices: int | list[int]
    if torch.cuda.is_available() and train.num_gpus:
        count = launched or max(train.num_gpus, len(train.gpu_ids))
        devices = list(train.gpu_ids) if len(train.gpu_ids) == count else list(range(count))
        pick_device([max(devices)])  # raises if there is no such GPU
        accelerator = "cuda"
    else:
        if train.num_gpus > 1 and not launched:
            notice(f"train.num_gpus is {train.num_gpus}, but there is no GPU. Training runs in one process on the CPU.")
        accelerator, devices, count = "cpu", launched or 1, launched or 1
    return {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": nodes,
        "sync_batchnorm": accelerator == "cuda" and count * nodes > 1,
    }


def _launched() -> tuple[int, int] | None:
    """The processes on each machine and the machines, if torchrun or SLURM started them. These outrank the spec."""
    if local := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        return local, int(os.environ.get("WORLD_SIZE", local)) // local
    if SLURMEnvironment.detect():
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        tasks = int(os.environ["SLURM_NTASKS"])
        return (tasks // nodes, nodes) if tasks > 1 else None
    return None


def choose_precision(asked: str, device: torch.device) -> str:
    """`auto` becomes the fastest format that the device has in hardware."""
    if device.type != "cuda":
        native = any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))
        return asked if asked != "auto" else "bf16" if native else "fp32"
    capability = torch.cuda.get_device_capability(device)
    if asked == "bf16" and capability < FIRST_WITH_BF16:
        name = torch.cuda.get_device_name(device)
        raise DinoExtendError(f"train.precision is bf16, which the {name} lacks. Set it to auto, fp16 or fp32.")
    if asked != "auto":
        return asked
    return "bf16" if capability >= FIRST_WITH_BF16 else "fp16" if capability >= FIRST_WITH_FP16 else "fp32"


def precision_plugins(precision: str, device: torch.device) -> list[Any]:
    # As a plugin rather than by name, since Lightning would silently turn fp16 into bf16 on a CPU.
    if precision == "fp16":
        return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE))]
    return [MixedPrecision("bf16-mixed", device.type)] if precision == "bf16" else []
