"""How many of one model's detections another reproduces. This needs no labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.metrics import match, overlaps

CONFIDENT = 0.4
SURVIVING = 0.3  # lower, so that a small change in a score near CONFIDENT does not count as a loss
MISTAKEN_IOU = 0.7


@dataclass(frozen=True)
class Agreement:
    confident: int
    survived: int

    @property
    def share(self) -> float:
        return self.survived / self.confident

    def to_json(self) -> dict[str, float]:
        return {"confident": self.confident, "survived": self.survived, "share": self.share}


def agreement(
    images: ImageSet,
    before: Sequence[Detections],
    after: Sequence[Detections],
    class_ids: Sequence[int],
    new_ids: Sequence[int],
) -> dict[int, Agreement]:
    """For each of `class_ids` that the old model detects confidently."""
    confident, survived = np.zeros((2, images.coverage.shape[1]), dtype=np.int64)
    for index in range(len(images) if class_ids else 0):
        old = confident_detections(images, index, before[index].of_classes(class_ids), new_ids)
        np.add.at(confident, old.labels, 1)
        np.add.at(survived, old.labels, survivors(old, after[index]))
    return {
        class_id: Agreement(int(confident[class_id]), int(survived[class_id]))
        for class_id in class_ids
        if confident[class_id]
    }


def confident_detections(images: ImageSet, index: int, found: Detections, new_ids: Sequence[int]) -> Detections:
    """Leaves out detections on ground truth of a new class as false positives, unless it is of their class too."""
    span, confident = images.span(index), found.above(CONFIDENT)
    class_ids = images.class_ids[span]
    on = (overlaps(confident.boxes, images.boxes[span]) >= MISTAKEN_IOU) & ~images.crowd[span]  # (detections, boxes)
    is_labelled_so = (on & (confident.labels[:, None] == class_ids)).any(1)
    return confident[is_labelled_so | ~(on & np.isin(class_ids, new_ids)).any(1)]


def survivors(old: Detections, new: Detections) -> np.ndarray:
    """Which of `old` are still detected, in the same place and with the same class."""
    return match(new.above(SURVIVING), old.boxes, old.labels) >= 0
