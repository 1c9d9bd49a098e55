"""Which pictures make each batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

ASPECT_GROUPS_PER_OCTAVE = 3


class BatchPlan(NamedTuple):
    """All that a loader worker needs to make a batch, so that the result does not depend on which one does."""

    indices: list[int]
    seed: int


class BatchPlanner(DistributedSampler):
    """Shuffles pictures into batches of like shape, and deals them out to the ranks.

    It is a DistributedSampler so that Lightning sets its epoch and does not wrap it in another.
    """

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int, ranks: int = 1, rank: int = 0) -> None:
        super().__init__(range(math.ceil(len(sizes) / batch_size)), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self.batch_size = batch_size
        self.groups = np.round(np.log2(sizes[:, 0] / sizes[:, 1]) * ASPECT_GROUPS_PER_OCTAVE)
        self._done: dict[int, int] = {}  # epoch -> batches that an interrupted run got through

    def start_at(self, epoch: int, batches_done: int) -> None:
        """For a resumed run. Lightning sets the epoch only after it has begun to load the first one."""
        self.set_epoch(epoch)
        self._done = {epoch: batches_done}

    def __iter__(self) -> Iterator[BatchPlan]:
        random = np.random.default_rng([self.seed, self.epoch])
        order = random.permutation(len(self.groups))
        order = order[self.groups[order].argsort(kind="stable")]
        batches = np.split(order, range(self.batch_size, len(order), self.batch_size))
        # Batches repeat until every rank has as many, or the last ranks would wait for ever.
        dealt = np.resize(random.permutation(len(batches)), self.total_size)
        seeds = random.integers(2**31, size=self.total_size)
        plans = [BatchPlan(batches[batch].tolist(), int(seed)) for batch, seed in zip(dealt, seeds, strict=True)]
        own = plans[self.rank :: self.num_replicas]
        done = self._done.get(self.epoch, 0)  # Lightning resumes by running only as many as were left
        return iter(own[done:] + own[:done])
