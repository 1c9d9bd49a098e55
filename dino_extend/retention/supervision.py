"""What each mode tells training about the pictures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.retention.model_labels import ModelLabels

BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))  # a score of 1 marks a real box


def plain(images: ImageSet) -> Supervision:
    """Whatever has no box is background, labelled for or not."""
    return Supervision(images, np.ones(len(images.rows), np.float32), np.ones(images.coverage.shape, bool))


def as_labelled(images: ImageSet) -> Supervision:
    """A class has background only in the pictures that are labelled for it."""
    complete = images.coverage == Coverage.COMPLETE
    # A class that is complete nowhere must learn its background somewhere, or it would fire on everything.
    fallback = (images.coverage == Coverage.INCOMPLETE) & ~complete.any(0)
    return replace(plain(images), exhaustive=complete | fallback)


def with_model_labels(images: ImageSet, labels: ModelLabels) -> Supervision:
    """The old model answers for its classes wherever the real labels do not."""
    real = as_labelled(images)
    made = [*labels.confident, *labels.doubtful]
    counts = [len(found) for found in made]
    pictures = np.arange(len(images))
    owners = np.concatenate([pictures.repeat(np.diff(images.starts)), np.tile(pictures, 2).repeat(counts)])
    order = owners.argsort(kind="stable")

    def merged(real_column: np.ndarray, made_columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([real_column, *made_columns])[order]

    together = replace(
        images,
        starts=np.searchsorted(owners[order], np.arange(len(images) + 1)),
        boxes=merged(images.boxes, [found.boxes for found in made]),
        rows=merged(images.rows, [found.rows for found in made]),
        crowd=merged(images.crowd, [np.repeat([False, True], len(images)).repeat(counts)]),
    )
    exhaustive = real.exhaustive.copy()
    exhaustive[:, list(labels.thresholds)] = True
    return Supervision(together, merged(real.scores, [found.scores.clip(max=BELOW_ONE) for found in made]), exhaustive)


def only_rows(images: ImageSet, rows: Sequence[int]) -> Supervision:
    """For a branch, which numbers its own classes from 0. `rows` are in rising order."""
    kept = np.isin(images.rows, rows)
    own = replace(
        images,
        coverage=images.coverage[:, list(rows)],
        starts=np.concatenate([[0], kept.cumsum()])[images.starts],
        boxes=images.boxes[kept],
        rows=np.searchsorted(rows, images.rows[kept]),
        crowd=images.crowd[kept],
    )
    # A picture that is labelled for none of these classes has nothing to teach them.
    return as_labelled(own.select(np.flatnonzero((own.coverage != Coverage.UNLABELLED).any(1))))
