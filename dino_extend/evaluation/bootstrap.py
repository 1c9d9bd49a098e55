"""Paired bootstrap intervals of changes in AP. Detections are matched once; a resample only weights the images."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dino_extend.core.progress import working
from dino_extend.evaluation.matching import Matches
from dino_extend.evaluation.metrics import RECALLS

RESAMPLES = 1000
CONFIDENCE = 0.95
SEED = 0
MAX_CELLS = 2**21  # of a (resamples, images or detections) array: 16 MB


class Interval(NamedTuple):
    """In points of AP."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:+z.1f} to {self.high:+z.1f}"


@dataclass(frozen=True)
class Intervals:
    per_class: dict[int, Interval]  # by class id, for the classes that have boxes
    old_mean: Interval | None
    new_mean: Interval | None


class WeightedAp:
    """One class's COCO AP when each image counts a given number of times.

    AP depends only on the precision at each true positive. So the detections that are false at every IoU, which are
    nearly all, are reduced to counts per image between one true positive and the next.
    """

    def __init__(self, matches: Matches, image_count: int) -> None:
        self.matches = matches
        is_kept = (matches.hits | matches.ignored).any(axis=0)
        kept = np.flatnonzero(is_kept)
        false = np.flatnonzero(~is_kept[: kept.max(initial=0)])
        self.owners, self.hits, self.ignored = matches.owners[kept], matches.hits[:, kept], matches.ignored[:, kept]
        # (kept, images): the false positives that rank just above each kept detection
        places = (np.searchsorted(kept, false), matches.owners[false])
        self.gaps = csr_array((np.ones(len(false)), places), shape=(len(kept), image_count))

    def __len__(self) -> int:
        return len(self.owners)

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """(resamples,) AP for (resamples, images) weights; NaN where a resample has no boxes."""
        boxes = weights[:, self.matches.box_owners].sum(axis=1, keepdims=True)
        own = weights[:, self.owners]  # (resamples, kept)
        ranks = np.cumsum(own + (self.gaps @ weights.T).T, axis=1)
        total = np.zeros(len(weights))
        for hits, ignored in zip(self.hits, self.ignored, strict=True):
            counted = ranks - np.cumsum(own * ignored, axis=1) if ignored.any() else ranks
            found = np.cumsum(own.compress(hits, axis=1), axis=1)  # (resamples, true positives)
            precision = found / np.maximum(counted.compress(hits, axis=1), 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(RECALLS, found / np.maximum(boxes, 1), side="right")
            total += (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1)
        return np.where(boxes[:, 0] > 0, total / (len(self.hits) * len(RECALLS)), np.nan)


@working("Resampling for the intervals")
def bootstrap(image_count: int, before: Mapping[int, Matches], after: Mapping[int, Matches]) -> Intervals:
    """Percentile intervals of `after` less `before`, which are by class id and share every resample.

    A class that `before` lacks is new, and its change is its AP. As in mAP, a resample leaves out the classes of which
    it has no boxes. Boxes that all lie in one image give no interval.
    """
    if not after or image_count < 2:
        return Intervals({}, None, None)
    then, now = (
        {class_id: WeightedAp(matches, image_count) for class_id, matches in side.items()} for side in (before, after)
    )
    widest = max(image_count, *(max(len(ap), len(ap.matches.box_owners)) for ap in (*then.values(), *now.values())))
    changes = 100 * np.hstack(  # (classes, resamples)
        [
            [ap(weights) - (then[class_id](weights) if class_id in then else 0) for class_id, ap in now.items()]
            for weights in resamples(image_count, max(1, MAX_CELLS // widest))
        ]
    )
    is_old = np.array([class_id in then for class_id in now])
    owners = [set(matches.box_owners.tolist()) for matches in after.values()]

    def interval(chosen: np.ndarray) -> Interval | None:
        return _interval(changes[chosen]) if len(set().union(*(owners[at] for at in chosen))) > 1 else None

    per_class = {class_id: found for at, class_id in enumerate(now) if (found := interval(np.array([at])))}
    return Intervals(per_class, interval(np.flatnonzero(is_old)), interval(np.flatnonzero(~is_old)))


def resamples(image_count: int, chunk: int) -> Iterator[np.ndarray]:
    """How often each image is drawn, as (at most `chunk`, images). The draws do not depend on `chunk`."""
    random = np.random.default_rng(SEED)
    for start in range(0, RESAMPLES, chunk):
        draws = (random.integers(image_count, size=image_count) for _ in range(min(chunk, RESAMPLES - start)))
        # Column-major, or each class's sparse product would copy it.
        yield np.array([np.bincount(drawn, minlength=image_count) for drawn in draws], dtype=np.float64, order="F")


def _interval(changes: np.ndarray) -> Interval | None:
    """Of the mean over classes of (classes, resamples) changes."""
    usable = changes[:, ~np.isnan(changes).all(axis=0)]
    if not usable.size:
        return None
    return Interval(*np.quantile(np.nanmean(usable, axis=0), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist())
