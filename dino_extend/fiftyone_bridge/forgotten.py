"""The objects that the old model finds and the new one does not."""

from collections.abc import Sequence

import numpy as np

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.agreement import SURVIVING, confident_detections, survivors
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.matching import SAME_OBJECT_IOU, best_overlap, match


def forgotten_objects(
    images: ImageSet, index: int, old: Detections, new: Detections, new_rows: Sequence[int]
) -> Detections:
    """With the old model's scores. The thresholds are fixed, as a ruined class's best one lets anything through."""
    span = images.span(index)
    boxes, rows = (column[span][~images.crowd[span]] for column in (images.boxes, images.rows))
    confident = confident_detections(images, index, old, new_rows)
    partners = match(confident, boxes, rows)
    lost = (partners >= 0) & (match(new.above(SURVIVING), boxes, rows) < 0)

    # Where the labels do not cover a class, there is only the old model's word for its objects.
    uncovered = confident[images.coverage[index, confident.rows] != Coverage.COMPLETE]
    unboxed = uncovered[best_overlap(uncovered.boxes, boxes) < SAME_OBJECT_IOU]
    gone = unboxed[~survivors(unboxed, new)]
    scores = np.concatenate([confident.scores[partners[lost]], gone.scores])
    return Detections(np.vstack([boxes[lost], gone.boxes]), scores, np.concatenate([rows[lost], gone.rows]))
