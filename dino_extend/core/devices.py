"""Device selection, out-of-memory detection, and gathering results across DDP ranks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from dino_extend.core.errors import DinoExtendError

# The driver, cuBLAS, cuDNN and the CPU's allocator raise plain RuntimeErrors.
_OOM_MESSAGES = ("out of memory", "ALLOC_FAILED", "can't allocate memory")

T = TypeVar("T")
R = TypeVar("R")


def pick_device(gpu_ids: Sequence[int] = ()) -> torch.device:
    """The first of `gpu_ids` (by default GPU 0), or the CPU on a machine with no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = gpu_ids[0] if gpu_ids else 0, torch.cuda.device_count()
    if not 0 <= index < count:
        raise DinoExtendError(f"gpu_ids asks for GPU {index}, which is not here. Choose from {list(range(count))}.")
    return torch.device("cuda", index)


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
