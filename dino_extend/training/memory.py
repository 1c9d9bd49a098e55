"""Decides whether activations must be recomputed to fit in memory."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from dino_extend.model import Detector
from dino_extend.model.layers import evaluating
from dino_extend.spec import Spec
from dino_extend.spec.dataset import DatasetSpec

PROBE_SIDE = 128
HALF_PRECISION_SHARE = 0.7  # norms and residuals stay in fp32
USABLE_SHARE = 0.8  # the rest is for the backward pass's own buffers, and for fragmentation
COPIES_OF_WEIGHTS = 4  # gradients, Adam's two moments and the average
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def needs_recompute(detector: Detector, spec: Spec, device: torch.device, precision: str) -> bool:
    share = HALF_PRECISION_SHARE if "16" in precision else 1
    activations = _most_pixels(spec.dataset) * _bytes_per_pixel(detector, device) * share
    weights = sum(parameter.nbytes for parameter in detector.parameters() if parameter.requires_grad)
    return activations + COPIES_OF_WEIGHTS * weights > USABLE_SHARE * _memory_of(device)


def _most_pixels(dataset: DatasetSpec) -> int:
    """In a batch. A wide picture and a tall one are padded to a square, and a crop can make any picture either."""
    recipe = dataset.augmentation
    longest = recipe.random_resize_max_size
    return dataset.batch_size * longest * (longest if dataset.batch_size > 1 else max(recipe.scales))


def _bytes_per_pixel(detector: Detector, device: torch.device) -> float:
    """What autograd keeps of a small picture. It is measured, so it holds for any backbone and frozen parts."""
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
    return memory / 2  # a CPU's memory has other users
