"""Device selection, out-of-memory detection, and gathering results across DDP ranks."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist

from dino_extend.core import gpus
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError

# The driver, cuBLAS, cuDNN and the CPU's allocator raise plain RuntimeErrors.
_OOM_MESSAGES = ("out of memory", "ALLOC_FAILED", "can't allocate memory")

T = TypeVar("T")
R = TypeVar("R")


def pick_device(gpu_ids: Sequence[int] = ()) -> torch.device:
    """The first of `gpu_ids` (by default GPU 0), or else the CPU, with the reason if the machine has a GPU."""
    if not torch.cuda.is_available():
        mention_unusable_gpu()
        return torch.device("cpu")
    index, count = gpu_ids[0] if gpu_ids else 0, torch.cuda.device_count()
    if not 0 <= index < count:
        raise DinoExtendError(f"gpu_ids asks for GPU {index}, which is not here. Choose from {list(range(count))}.")
    if (reason := gpus.why_no_kernels(index)) is None:
        return torch.device("cuda", index)
    if usable := [other for other in range(count) if gpus.why_no_kernels(other) is None]:
        raise DinoExtendError(
            f"GPU {index} cannot be used. Choose from {usable}, with gpu_ids or CUDA_VISIBLE_DEVICES. {reason}"
        )
    warn_once(f"Running on the CPU. {reason}")
    return torch.device("cpu")


def mention_unusable_gpu() -> None:
    """For work on the CPU: warns if the machine has a GPU that PyTorch does not see."""
    if not torch.cuda.is_available() and (reason := gpus.why_unavailable()):
        warn_once(f"Running on the CPU. {reason}")


@contextmanager
def explained_gpu_errors() -> Iterator[None]:
    """Around a move that the user asked for, and which may be to a GPU that PyTorch does not see."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # a CPU-only build raises the second
        if not re.search("CUDA|NVIDIA", str(error)) or torch.cuda.is_available():
            raise
        if (reason := gpus.why_unavailable()) is None:
            raise
        raise DinoExtendError(reason) from error


def require_kernels(device: torch.device) -> None:
    if device.type == "cuda" and (reason := gpus.why_no_kernels(device.index)):
        raise DinoExtendError(reason)


def half_precision(device: torch.device) -> torch.autocast:
    """For inference: bf16 on a CPU, and fp16 on a GPU that has tensor cores."""
    if device.type == "cuda" and not gpus.has_tensor_cores(device):
        warn_once(f"The {torch.cuda.get_device_name(device)} has no tensor cores, so `half` is ignored.")
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, torch.bfloat16 if device.type == "cpu" else torch.float16)


@cache
def warn_once(text: str) -> None:
    """A run asks for its device and its precision many times."""
    warn(text)


def is_out_of_memory(error: Exception) -> bool:
    reported = any(sign in str(error) for sign in _OOM_MESSAGES)
    return reported or isinstance(error, torch.OutOfMemoryError | MemoryError)


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gather(results: dict[int, T]) -> list[T]:
    """Every rank's results, by image index. An image that two ranks processed counts once."""
    parts = [results] * rank_and_count()[1]
    if len(parts) > 1:
        dist.all_gather_object(parts, results)
    merged = {number: result for part in parts for number, result in part.items()}
    return [merged[number] for number in sorted(merged)]


def map_across_ranks(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """Shards the items across the ranks, and returns all results on every rank."""
    rank, count = rank_and_count()
    return gather(dict(zip(range(rank, len(items), count), work(items[rank::count]), strict=True)))
