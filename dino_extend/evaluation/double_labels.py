"""Objects of a new class that the model also detects as an old one, such as a card that is a book too."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, match, overlaps
from dino_extend.evaluation.verdict import DEFAULT_THRESHOLD

MIN_OBJECTS = 2


class DoubleLabel(NamedTuple):
    name: str  # of the new class
    detected: int  # its objects that the model finds
    also: dict[str, int]  # by old class, on how many of those it is detected too, most first

    def __str__(self) -> str:
        others = " or ".join(f"{name} ({count})" for name, count in self.also.items())
        return f"Of {self.detected} detected objects of {self.name}, some are also detected as {others}."


def find_double_labels(
    images: ImageSet,
    classes: Sequence[str],
    detections: Sequence[Detections],
    new_ids: Collection[int],
    old_ids: Collection[int],
) -> list[DoubleLabel]:
    """An old class that is labelled on the object is right to be there."""
    detected: Counter[int] = Counter()
    also: dict[int, Counter[str]] = {class_id: Counter() for class_id in new_ids}
    for index, found in enumerate(detections):
        boxes, class_ids = images.boxes[images.span(index)], images.class_ids[images.span(index)]
        old = found.of_classes(list(old_ids)).above(DEFAULT_THRESHOLD)
        for class_id in set(class_ids.tolist()).intersection(new_ids):
            new = found.of_classes([class_id]).above(DEFAULT_THRESHOLD)
            partners = match(new, boxes[class_ids == class_id])
            wrong = old[~np.isin(np.arange(len(old)), match(old, boxes, class_ids))]
            for is_on_it in overlaps(new.boxes[partners[partners >= 0]], wrong.boxes) > SAME_OBJECT_IOU:
                detected[class_id] += 1
                also[class_id].update({classes[other] for other in wrong.labels[is_on_it]})
    frequent = (class_id for class_id, others in also.items() if others.total() >= MIN_OBJECTS)
    return [DoubleLabel(classes[each], detected[each], dict(also[each].most_common())) for each in frequent]
