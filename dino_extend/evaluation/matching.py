"""COCO's matching of detections to boxes, at each of its IoU thresholds.

pycocotools visits every image for every class. It also needs a dict for each detection, as faster-coco-eval does, which
is gigabytes on a large set. So each image is matched once, for all its classes, into flat arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pycocotools.mask import iou

from dino_extend.core.detections import Detections, corner_and_size, indices_by_class
from dino_extend.data.image_set import Coverage, ImageSet

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
MAX_DETECTIONS = 100  # per image and class
_BITS = 1 << np.arange(len(IOU_THRESHOLDS), dtype=np.uint16)
# One detection. `hits` and `ignored` have a bit for each IoU threshold.
_RECORD = np.dtype([("label", "i4"), ("owner", "i4"), ("score", "f4"), ("hits", "u2"), ("ignored", "u2")])


@dataclass(frozen=True)
class Matches:
    """COCO's matching of one class, with the detections of all images ranked best first."""

    scores: np.ndarray  # (detections,)
    owners: np.ndarray  # (detections,) image indices
    hits: np.ndarray  # (10 IoU thresholds, detections) bool: true positives
    ignored: np.ndarray  # the same shape: inside a crowd, so neither true nor false
    box_owners: np.ndarray  # (boxes,) image indices, without crowds


def overlaps(first: np.ndarray, second: np.ndarray, *, crowd: bool = False) -> np.ndarray:
    """(first, second) IoU of corner boxes. With `crowd`, the intersection over the first box's area."""
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    return iou(corner_and_size(first), corner_and_size(second), [crowd] * len(second))


def match_classes(images: ImageSet, detections: Sequence[Detections]) -> dict[int, Matches]:
    """By class id, for the classes that have boxes. A class counts only in the images that are labelled for it."""
    owners = images.owners()
    counted = ~images.crowd & (images.coverage[owners, images.class_ids] != Coverage.UNLABELLED)
    owners, class_ids = owners[counted], images.class_ids[counted]
    measured = np.bincount(class_ids, minlength=images.coverage.shape[1]) > 0
    records, end = np.empty(sum(map(len, detections)), _RECORD), 0
    for index in range(len(images)):
        found = _scored(detections[index], measured & (images.coverage[index] != Coverage.UNLABELLED))
        own, end = records[end : end + len(found)], end + len(found)
        own["label"], own["owner"], own["score"] = found.labels, index, found.scores
        own["hits"], own["ignored"] = (_BITS @ flags for flags in _match_image(images, index, found))
    by_class, boxes_by_class = (indices_by_class(ids, len(measured)) for ids in (records["label"][:end], class_ids))
    return {
        class_id: _ranked(records[by_class[class_id]], owners[boxes_by_class[class_id]])
        for class_id in np.flatnonzero(measured).tolist()
    }


def _scored(found: Detections, counts: np.ndarray) -> Detections:
    """The best MAX_DETECTIONS of each class that `counts`, class by class and best first."""
    order = np.lexsort((-found.scores, found.labels))
    labels = found.labels[order]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    return found[order[counts[labels] & (place_in_class < MAX_DETECTIONS)]]


def _match_image(images: ImageSet, index: int, found: Detections) -> tuple[np.ndarray, np.ndarray]:
    """(thresholds, detections) hits and ignored. Each detection in turn takes the free box that it overlaps most."""
    span = images.span(index)

    def overlaps_in_class(crowd: bool) -> np.ndarray:
        chosen = np.flatnonzero(images.crowd[span] == crowd)[::-1]  # of equal overlaps, COCO takes the last
        same_class = found.labels[:, None] == images.class_ids[span][chosen]
        return overlaps(found.boxes, images.boxes[span][chosen], crowd=crowd) * same_class

    overlap, levels = overlaps_in_class(crowd=False), np.arange(len(IOU_THRESHOLDS))
    hits, free = np.zeros((len(levels), len(found)), bool), np.ones((len(levels), overlap.shape[1]), bool)
    for detection in np.flatnonzero(overlap.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        available = overlap[detection] * free
        best = available.argmax(axis=1)
        hits[:, detection] = hit = available[levels, best] >= IOU_THRESHOLDS
        free[hit, best[hit]] = False
    in_crowd = overlaps_in_class(crowd=True).max(axis=1, initial=0) >= IOU_THRESHOLDS[:, None]
    return hits, in_crowd & ~hits


def _ranked(records: np.ndarray, box_owners: np.ndarray) -> Matches:
    records = records[np.argsort(-records["score"], kind="stable")]  # ties rank as in COCO
    hits, ignored = (records[name] & _BITS[:, None] > 0 for name in ("hits", "ignored"))
    return Matches(records["score"].copy(), records["owner"].copy(), hits, ignored, box_owners)
