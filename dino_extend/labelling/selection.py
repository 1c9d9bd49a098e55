"""Which detections become labels, and which ignore regions. Nothing here needs ground truth."""

from collections.abc import Sequence

import numpy as np
import torch
from torchvision.ops import box_convert

from dino_extend.core.boxes import box_ioa, iou
from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.retention.pseudo_labels import PseudoLabels, make_pseudo_labels

MIN_THRESHOLD = 0.1  # or a class that the images lack would be labelled from noise
NESTED_IOA, APART_IOU = 0.8, 0.2
MEMBER_SHARE = 0.3  # of a group's score, which its members reach and an object's parts do not
# Of the threshold. Look-alikes score below this, and a model that never sees them as background takes them all.
DOUBT_SHARE = 0.7


def best_scores(detections: Sequence[Detections], num_classes: int) -> list[float]:
    best = np.zeros(num_classes)
    for found in detections:
        np.maximum.at(best, found.labels, found.scores)
    return best.tolist()


def derive_threshold(best_score: float, share: float) -> float:
    """Models and phrases differ in how high they score, and a class's clearest object shows by how much."""
    return max(round(share * best_score, 3), MIN_THRESHOLD)


def select_labels(images: ImageSet, detections: Sequence[Detections], thresholds: Sequence[float]) -> PseudoLabels:
    """As a teacher's detections are sorted. `thresholds` are those of the first class ids."""
    return make_pseudo_labels(images, detections, range(len(thresholds)), dict(enumerate(thresholds)), min_score=0)


def whole_objects(found: Detections, thresholds: Sequence[float]) -> Detections:
    """An open-vocabulary model also boxes groups and parts, which NMS misses as their IoU with the object is low."""
    found = found[found.scores >= DOUBT_SHARE * np.asarray(thresholds)[found.labels]]
    boxes = box_convert(torch.from_numpy(found.boxes), "xyxy", "cxcywh")
    # (K, K): the column's box lies inside the row's, and has its class.
    holds = (box_ioa(boxes, boxes[:, None]).numpy() > NESTED_IOA) & (found.labels[:, None] == found.labels)
    nested = holds | holds.T
    apart = iou(boxes[:, None], boxes).numpy() < APART_IOU
    members = holds & ~holds.T & (found.scores >= MEMBER_SHARE * found.scores[:, None])
    is_group = ((members @ (apart & ~nested)) & members).any(1)  # two of its members are different objects
    kept = np.zeros(len(found), bool)
    for index in np.flatnonzero(~is_group):  # best first
        kept[index] = not nested[index, kept].any()
    return found[kept]
