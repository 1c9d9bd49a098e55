"""The devices and the precision that a spec asks for, as arguments of Lightning's Trainer."""

import os
from typing import Any

import torch
from pytorch_lightning.plugins import MixedPrecision

from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.spec import TrainSpec

FIRST_WITH_FP16, FIRST_WITH_BF16 = (7, 0), (8, 0)  # CUDA capabilities; earlier GPUs only emulate them


def device_arguments(train: TrainSpec) -> dict[str, Any]:
    launched = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or 0)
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
        "num_nodes": train.num_nodes,
        "sync_batchnorm": accelerator == "cuda" and count * train.num_nodes > 1,
    }


def choose_precision(asked: str, device: torch.device) -> str:
    """`auto` becomes the fastest format that the device has in hardware."""
    if device.type != "cuda":
        return asked if asked != "auto" else "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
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
        return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type))]
    return [MixedPrecision("bf16-mixed", device.type)] if precision == "bf16" else []
