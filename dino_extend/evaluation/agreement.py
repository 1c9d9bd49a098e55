"""How many of the old model's confident detections the new model still makes. This is not accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.matching import best_overlap, match

CONFIDENT = 0.4
SURVIVING = 0.3  # lower, so that a score that only wavers around CONFIDENT is not counted as a loss
MISTAKEN_IOU = 0.7


@dataclass(frozen=True)
class Agreement:
    confident: int
    survived: int

    @property
    def share(self) -> float:
        return self.survived / self.confident


def agreement(
    images: ImageSet,
    before: Sequence[Detections],
    after: Sequence[Detections],
    rows: Sequence[int],
    new_rows: Sequence[int],
) -> dict[int, Agreement]:
    """For each of `rows` in which the old model has a confident detection."""
    confident, survived = np.zeros((2, images.coverage.shape[1]), dtype=np.int64)
    for index in range(len(images) if rows else 0):
        old = confident_detections(images, index, before[index].of_rows(rows), new_rows)
        np.add.at(confident, old.rows, 1)
        np.add.at(survived, old.rows, survivors(old, after[index]))
    return {row: Agreement(int(confident[row]), int(survived[row])) for row in rows if confident[row]}


def confident_detections(images: ImageSet, index: int, found: Detections, new_rows: Sequence[int]) -> Detections:
    """Leaves out labelled objects of a new class that the old model took for an old one: losing those is right."""
    span = images.span(index)
    new_objects = images.boxes[span][np.isin(images.rows[span], new_rows) & ~images.crowd[span]]
    confident = found.above(CONFIDENT)
    return confident[best_overlap(confident.boxes, new_objects) < MISTAKEN_IOU]


def survivors(old: Detections, new: Detections) -> np.ndarray:
    """Which of `old` are still found, in the same place and class."""
    return match(new.above(SURVIVING), old.boxes, old.rows) >= 0
