"""The old model's boxes, for the classes that a picture's own labels do not cover."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou, nms

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.detections import Detections

SAME_OBJECT_IOU = 0.6
SUSPECT_IOU = 0.35  # with an object of a new class, which the old model boxes loosely if it mistakes it
LOWEST_SCORE = 0.1  # below this, a box is background
THRESHOLD_RANGE = (0.3, 0.5)
DOUBTFUL_SHARE = 0.4  # of a class's threshold


@dataclass(frozen=True)
class ModelLabels:
    """One entry a picture in each list."""

    confident: list[Detections]  # become targets
    doubtful: list[Detections]  # are neither object nor background
    thresholds: dict[int, float]  # by row

    def counts(self, row: int) -> tuple[int, int]:
        """The confident and the doubtful boxes of a class."""
        confident, doubtful = (
            sum(int((d.rows == row).sum()) for d in kind) for kind in (self.confident, self.doubtful)
        )
        return confident, doubtful


def make_model_labels(
    images: ImageSet, detections: Sequence[Detections], rows: Sequence[int], fixed_thresholds: Mapping[int, float]
) -> ModelLabels:
    """Sort the old model's detections of the classes `rows`. A real box always wins over them."""
    candidates = [_candidates(images, index, found.of_rows(rows)) for index, found in enumerate(detections)]
    leading = [_best_class_of_each_object(found) for found in candidates]
    scores = np.concatenate([found.scores[best] for found, best in zip(candidates, leading, strict=True)])
    scored_rows = np.concatenate([found.rows[best] for found, best in zip(candidates, leading, strict=True)])
    thresholds = {row: fixed_thresholds.get(row, derive_threshold(scores[scored_rows == row])) for row in rows}

    confident, doubtful = [], []
    for index, (found, best) in enumerate(zip(candidates, leading, strict=True)):
        threshold = np.array([thresholds[row] for row in found.rows])
        sure = best & (found.scores >= threshold) & ~_near_new_object(images, index, found, rows)
        confident.append(found[sure])
        doubtful.append(found[~sure & (found.scores >= DOUBTFUL_SHARE * threshold)])
    return ModelLabels(confident, doubtful, thresholds)


def derive_threshold(scores: np.ndarray) -> float:
    """Half of what the class's clear objects score, since models and classes differ in how high they go."""
    low, high = THRESHOLD_RANGE
    plausible = scores[scores >= low]
    return float(np.clip(np.quantile(plausible, 0.9) / 2, low, high)) if len(plausible) else low


def _candidates(images: ImageSet, index: int, found: Detections) -> Detections:
    """One box an object and class, where the picture's labels neither cover the class nor hold the object."""
    found = found.above(LOWEST_SCORE)
    has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
    found = found[has_area & (images.coverage[index, found.rows] != Coverage.COMPLETE)]
    boxes, scores, rows = map(torch.from_numpy, (found.boxes, found.scores, found.rows))
    distinct = batched_nms(boxes, scores, rows, SAME_OBJECT_IOU)
    span = images.span(index)
    # Whatever its class: this is what stops a new object from being taught as the old class that it resembles.
    real = torch.from_numpy(images.boxes[span][~images.crowd[span]])
    taken = (box_iou(boxes[distinct], real) > SAME_OBJECT_IOU).any(1)
    return found[distinct[~taken].numpy()]


def _near_new_object(images: ImageSet, index: int, found: Detections, old_rows: Sequence[int]) -> np.ndarray:
    """(K,) bool. Such a box may be that object or a true neighbour, so it can be no more than doubtful."""
    span = images.span(index)
    new = images.boxes[span][~images.crowd[span] & ~np.isin(images.rows[span], old_rows)]
    return (box_iou(torch.from_numpy(found.boxes), torch.from_numpy(new)) > SUSPECT_IOU).any(1).numpy()


def _best_class_of_each_object(found: Detections) -> np.ndarray:
    """(K,) bool. The old model often gives one object a second, weaker class, which must not become a target."""
    best = np.zeros(len(found), dtype=bool)
    best[nms(torch.from_numpy(found.boxes), torch.from_numpy(found.scores), SAME_OBJECT_IOU).numpy()] = True
    return best
