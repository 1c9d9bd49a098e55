"""The objects that the old model finds and the new one does not.

The thresholds are fixed, since the one with the best F1 lets anything through for a ruined class.
"""

from collections.abc import Sequence

import numpy as np

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.agreement import SURVIVING, confident_detections, survivors
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.matching import SAME_OBJECT_IOU, best_overlap, match


def forgotten_objects(
    images: ImageSet, before: Sequence[Detections], after: Sequence[Detections], new_rows: Sequence[int]
) -> list[Detections]:
    """For each picture, with the old model's scores. `before` must hold no background rows."""
    covered = (images.coverage == Coverage.COMPLETE) & (images.box_counts() > 0)  # (images, classes)
    return [
        _forgotten(images, index, confident_detections(images, index, old, new_rows), new, covered[index])
        for index, (old, new) in enumerate(zip(before, after, strict=True))
    ]


def _forgotten(images: ImageSet, index: int, confident: Detections, new: Detections, covered: np.ndarray) -> Detections:
    span = images.span(index)
    boxes, rows = (column[span][~images.crowd[span]] for column in (images.boxes, images.rows))
    partners = match(confident, boxes, rows)
    lost = (partners >= 0) & (match(new.above(SURVIVING), boxes, rows) < 0)

    # Where the labels do not cover a class, there is only the old model's word for its objects.
    uncovered = confident[~covered[confident.rows]]
    unboxed = uncovered[best_overlap(uncovered.boxes, boxes) < SAME_OBJECT_IOU]
    gone = unboxed[~survivors(unboxed, new)]
    scores = np.concatenate([confident.scores[partners[lost]], gone.scores])
    return Detections(np.vstack([boxes[lost], gone.boxes]), scores, np.concatenate([rows[lost], gone.rows]))
