"""The devices and the precision that a spec asks for, as arguments of Lightning's Trainer."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import MixedPrecision, TorchSyncBatchNorm
from pytorch_lightning.plugins.environments import SLURMEnvironment
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from torch import Tensor, nn

from dino_extend.core.devices import pick_device, warn_once
from dino_extend.core.display import notice, quiet
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.gpus import has_bf16, has_tensor_cores
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import Student
from dino_extend.spec import Spec, TrainSpec
from dino_extend.spec.dataset import DatasetSpec

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16")
FIRST_LOSS_SCALE = 2.0**8  # from PyTorch's 2 ** 16, a short run would lose its first steps to overflows

PROBE_SIDE = 128
HALF_PRECISION_SHARE = 0.7  # norms and residuals stay in fp32
USABLE_SHARE = 0.8  # the rest is for the backward pass's own buffers, and for fragmentation
COPIES_OF_WEIGHTS = 4  # gradients, Adam's two moments and the average
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_arguments(train: TrainSpec) -> dict[str, Any]:
    launched, nodes = _launched() or (0, train.num_nodes)
    count = launched or max(train.num_gpus, len(train.gpu_ids))
    gpu_ids = list(train.gpu_ids) if len(train.gpu_ids) == count else list(range(count))
    devices: int | list[int]
    # Each is checked, the highest first: of several that are not here, that one says most.
    if train.num_gpus and all(pick_device([index]).type == "cuda" for index in sorted(gpu_ids, reverse=True)):
        accelerator, devices = "cuda", gpu_ids
    else:
        if train.num_gpus > 1 and not launched:
            notice(
                f"train.num_gpus is {train.num_gpus}, but there is no GPU to use. "
                "Training runs in one process on the CPU."
            )
        accelerator, devices, count = "cpu", launched or 1, launched or 1
    return {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": nodes,
        "sync_batchnorm": accelerator == "cuda" and count * nodes > 1,
    }


def process_count(train: TrainSpec) -> int:
    with quiet():
        arguments = device_arguments(train)
    devices = arguments["devices"]
    return arguments["num_nodes"] * (devices if isinstance(devices, int) else len(devices))


def _launched() -> tuple[int, int] | None:
    """The processes on each machine and the machines, if torchrun or SLURM started them. These override the spec."""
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
    if asked == "bf16" and not has_bf16(device):
        name = torch.cuda.get_device_name(device)
        raise DinoExtendError(f"train.precision is bf16, which the {name} lacks. Set it to auto, fp16 or fp32.")
    if asked != "auto":
        return asked
    return "bf16" if has_bf16(device) else "fp16" if has_tensor_cores(device) else "fp32"


def check_trainer_precision(precision: str, device: torch.device) -> None:
    """`precision` is Lightning's name. A user's own Trainer takes any, whatever the GPU."""
    if device.type != "cuda":
        return
    if precision.startswith("bf16") and not has_bf16(device):
        better = "16-mixed" if has_tensor_cores(device) else "32-true"
        warn_once(
            f"The {torch.cuda.get_device_name(device)} only emulates bf16, which is slow and takes far more memory. "
            f'Give the Trainer precision="{better}".'
        )
    elif precision.startswith("16") and not has_tensor_cores(device):
        warn_once(
            f"The {torch.cuda.get_device_name(device)} has no tensor cores, so fp16 gains no speed, and may give NaN. "
            'Set train.precision to auto, or give your own Trainer precision="32-true".'
        )


def precision_plugins(precision: str, device: torch.device) -> list[Any]:
    # As a plugin rather than by name, since Lightning would silently turn fp16 into bf16 on a CPU.
    if precision == "fp16":
        return [MixedPrecision("16-mixed", device.type, torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE))]
    return [MixedPrecision("bf16-mixed", device.type)] if precision == "bf16" else []


def needs_recompute(detector: Student, spec: Spec, device: torch.device, precision: str) -> bool:
    share = HALF_PRECISION_SHARE if "16" in precision else 1
    activations = _max_pixels(spec.dataset) * _bytes_per_pixel(detector, device) * share
    weights = sum(parameter.nbytes for parameter in detector.parameters() if parameter.requires_grad)
    return activations + COPIES_OF_WEIGHTS * weights > USABLE_SHARE * _memory_of(device)


def _max_pixels(dataset: DatasetSpec) -> int:
    """Per batch. A wide image and a tall one are padded to a square, and a crop can make any image either."""
    recipe = dataset.augmentation
    longest = recipe.random_resize_max_size
    return dataset.batch_size * longest * (longest if dataset.batch_size > 1 else max(recipe.scales))


def _bytes_per_pixel(detector: Student, device: torch.device) -> float:
    """Activation memory, measured on a small image so that it holds for any backbone and frozen parts."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in detector.parameters()}
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        evaluating(detector),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing),
    ):
        detector.encode(torch.zeros(1, 3, PROBE_SIDE, PROBE_SIDE, device=device))
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights) / PROBE_SIDE**2


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if not hasattr(os, "sysconf"):
        return 0
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # with no limit, the file is absent or says "max"
        memory = min(memory, int(CONTAINER_LIMIT.read_bytes()))
    return memory / 2  # other programs share the RAM


class SyncedNorms(TorchSyncBatchNorm):
    """Lightning's version converts every batch norm subclass, which drops its extra behaviour and its hooks."""

    def __init__(self) -> None:
        self._originals: dict[str, nn.Module] = {}

    def apply(self, model: nn.Module) -> nn.Module:
        self._originals = {name: part for name, part in model.named_modules() if _is_plain(part)}
        for name, norm in self._originals.items():
            model.set_submodule(name, convert_sync_batchnorm(norm).train(norm.training))  # older timm drops the mode
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        for name, norm in self._originals.items():
            synced = model.get_submodule(name)
            # The two share their weights, but a move to the GPU makes new statistics.
            for key, statistic in synced.named_buffers(recurse=False):
                setattr(norm, key, statistic)
            model.set_submodule(name, norm.train(synced.training))
        return model


def _is_plain(part: nn.Module) -> bool:
    return type(part) in (nn.BatchNorm2d, BatchNormAct2d) and not (part._forward_hooks or part._forward_pre_hooks)
