"""Sharing per-picture results among the processes of a distributed run."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")
R = TypeVar("R")


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gather(results: dict[int, T]) -> list[T]:
    """Every rank's results, by picture number. A picture that two ranks were dealt counts once."""
    parts = [results] * rank_and_count()[1]
    if len(parts) > 1:
        dist.all_gather_object(parts, results)
    merged = {number: result for part in parts for number, result in part.items()}
    return [merged[number] for number in sorted(merged)]


def map_across_ranks(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
    """Each rank works on a share of the items, and all get every result."""
    rank, count = rank_and_count()
    return gather(dict(zip(range(rank, len(items), count), work(items[rank::count]), strict=True)))
