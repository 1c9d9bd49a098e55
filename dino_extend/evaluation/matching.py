"""Pair detections with boxes, one to one."""

import numpy as np
from pycocotools.mask import iou

from dino_extend.evaluation.detections import Detections, coco_boxes

SAME_OBJECT_IOU = 0.5


def overlaps(first: np.ndarray, second: np.ndarray, *, crowd: bool = False) -> np.ndarray:
    """(first, second) IoU of corner boxes. Against a `crowd`, it is the share of the first box that lies inside."""
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    return iou(coco_boxes(first), coco_boxes(second), [crowd] * len(second))


def best_overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each box's highest IoU with any of `others`."""
    return overlaps(boxes, others).max(axis=1, initial=0)


def match(found: Detections, boxes: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """For each box, the index of its detection or -1. With `rows`, the classes must agree.

    As in COCO, each detection in turn, best first, takes the free box that it overlaps most.
    """
    overlap = overlaps(found.boxes, boxes)
    if rows is not None:
        overlap = overlap * (found.rows[:, None] == rows)
    partners = np.full(len(boxes), -1)
    for index in np.flatnonzero((overlap >= SAME_OBJECT_IOU).any(axis=1)):
        free = overlap[index] * (partners < 0)
        if free.max() >= SAME_OBJECT_IOU:
            partners[free.argmax()] = index
    return partners
