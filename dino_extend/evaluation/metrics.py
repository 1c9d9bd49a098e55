"""COCO average precision, computed by pycocotools."""

import io
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou

from dino_extend.core.classes import is_background
from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import Detections, coco_boxes
from dino_extend.core.display import Displayed, Table
from dino_extend.data.image_set import Coverage, ImageSet

SAME_OBJECT_IOU = 0.5

NOT_MEASURED = "not measured"


def overlaps(first: np.ndarray, second: np.ndarray, *, crowd: bool = False) -> np.ndarray:
    """(first, second) IoU of corner boxes. With `crowd`, the intersection over the first box's area."""
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    return iou(coco_boxes(first), coco_boxes(second), [crowd] * len(second))


def best_overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each box's highest IoU with any of `others`."""
    return overlaps(boxes, others).max(axis=1, initial=0)


def match(found: Detections, boxes: np.ndarray, class_ids: np.ndarray | None = None) -> np.ndarray:
    """For each box, the index of its detection or -1. With `class_ids`, the classes must agree.

    As in COCO, each detection in turn, best first, takes the unmatched box that it overlaps most.
    """
    overlap = overlaps(found.boxes, boxes)
    if class_ids is not None:
        overlap = overlap * (found.labels[:, None] == class_ids)
    partners = np.full(len(boxes), -1)
    for index in np.flatnonzero((overlap >= SAME_OBJECT_IOU).any(axis=1)):
        free = overlap[index] * (partners < 0)
        if free.max() >= SAME_OBJECT_IOU:
            partners[free.argmax()] = index
    return partners


@dataclass(frozen=True)
class OperatingPoint:
    """Precision and recall at IoU 0.5 when detections that score under `threshold` are dropped."""

    threshold: float
    precision: float
    recall: float


@dataclass(frozen=True)
class Matches:
    """COCO's matching of one class, with the detections of all images ranked best first."""

    scores: np.ndarray  # (detections,)
    owners: np.ndarray  # (detections,) image indices
    hits: np.ndarray  # (10 IoU thresholds, detections) bool: true positives
    ignored: np.ndarray  # the same shape: inside a crowd, so neither true nor false
    box_owners: np.ndarray  # (boxes,) image indices, without crowds


@dataclass(frozen=True)
class ClassScore:
    """Metrics run from 0 to 1. They are None for a class without boxes, which cannot be measured."""

    name: str
    boxes: int
    ap: float | None = None
    ap50: float | None = None
    curve: tuple[float, ...] = field(default=(), repr=False)  # precision at IoU 0.5, for recalls 0, 0.01, ... 1
    best_f1: OperatingPoint | None = None  # also None if there is no true positive
    matches: Matches | None = field(default=None, repr=False, compare=False)  # for the bootstrap


@dataclass(frozen=True)
class Scores(Displayed):
    per_class: list[ClassScore]  # by class id

    @property
    def mAP(self) -> float | None:
        return mean_of_measured(entry.ap for entry in self.per_class)

    @property
    def mAP50(self) -> float | None:
        return mean_of_measured(entry.ap50 for entry in self.per_class)

    def listed(self) -> dict[int, ClassScore]:
        """By class id, without the background classes that have no boxes."""
        return {
            class_id: entry
            for class_id, entry in enumerate(self.per_class)
            if entry.boxes or not is_background(entry.name)
        }

    def to_json(self) -> dict[str, Any]:
        per_class = [
            {"row": class_id, "name": entry.name, "boxes": entry.boxes, "AP": entry.ap, "AP50": entry.ap50}
            for class_id, entry in self.listed().items()
        ]
        return {"mAP": self.mAP, "mAP50": self.mAP50, "per_class": per_class}

    def _paragraphs(self) -> list[object]:
        lines = [(entry.name, entry.boxes, points(entry.ap), points(entry.ap50)) for entry in self.listed().values()]
        total = ("Mean", sum(entry.boxes for entry in self.per_class), points(self.mAP), points(self.mAP50))
        return [Table(["Class", "Boxes", "AP", "AP50"], [*lines, total])]


def points(fraction: float | None) -> str:
    """A metric from 0 to 1 as tables show it."""
    return NOT_MEASURED if fraction is None else f"{100 * fraction:.1f}"


def mean_of_measured(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def score(images: ImageSet, detections: Sequence[Detections], classes: Sequence[str]) -> Scores:
    """AP over IoU 0.5 to 0.95 for each class, on the images that are labelled for it."""
    counted = images.coverage != Coverage.UNLABELLED  # (images, classes)
    owners = images.owners()
    counts = np.bincount(images.class_ids[counted[owners, images.class_ids] & ~images.crowd], minlength=len(classes))
    per_class = [ClassScore(name, 0) for name in classes]
    for class_id in np.flatnonzero(counts).tolist():
        evaluation = _evaluate(images, detections, class_id, np.flatnonzero(counted[:, class_id]).tolist())
        per_class[class_id] = _class_score(classes[class_id], int(counts[class_id]), evaluation)
    return Scores(per_class)


def _evaluate(images: ImageSet, detections: Sequence[Detections], class_id: int, indices: list[int]) -> COCOeval:
    """One class, on the images at `indices`."""
    truth, found = CocoWriter({class_id: ""}), CocoWriter({class_id: ""})
    for index in indices:
        truth.add_image(index)
        found.add_image(index)
        span, predicted = images.span(index), detections[index]
        if (chosen := images.class_ids[span] == class_id).any():
            for box, crowd in zip(coco_boxes(images.boxes[span][chosen]), images.crowd[span][chosen], strict=True):
                truth.add_box(index, class_id, box, iscrowd=crowd)
        if (chosen := predicted.labels == class_id).any():
            scores = predicted.scores[chosen].tolist()
            for box, confidence in zip(coco_boxes(predicted.boxes[chosen]), scores, strict=True):
                found.add_box(index, class_id, box, score=confidence)
    with redirect_stdout(io.StringIO()):  # pycocotools prints at every step
        evaluation = COCOeval(_indexed(truth), _indexed(found), "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = evaluation.params.areaRng[:1], ["all"]
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _indexed(contents: CocoWriter) -> COCO:
    dataset = COCO()
    dataset.dataset = contents.to_json()
    dataset.createIndex()
    return dataset


def _class_score(name: str, boxes: int, evaluation: COCOeval) -> ClassScore:
    precision = evaluation.eval["precision"][:, :, 0, 0, 0]  # (10 IoU thresholds, 101 recalls)
    at_half, matches = precision[0], _matches([image for image in evaluation.evalImgs if image])
    curve, best = tuple(at_half.tolist()), _best_f1(matches, boxes)
    return ClassScore(name, boxes, float(precision.mean()), float(at_half.mean()), curve, best, matches)


def _matches(images: list[dict[str, Any]]) -> Matches:
    def joined(key: str) -> np.ndarray:
        return np.concatenate([image[key] for image in images], axis=-1)

    def owners(key: str) -> np.ndarray:
        return np.repeat([image["image_id"] for image in images], [len(image[key]) for image in images])

    scores, ignored = joined("dtScores"), joined("dtIgnore").astype(bool)
    hits, order = (joined("dtMatches") > 0) & ~ignored, np.argsort(-scores, kind="stable")  # ties rank as in COCO
    box_owners = owners("gtIgnore")[joined("gtIgnore") == 0]
    return Matches(scores[order], owners("dtScores")[order], hits[:, order], ignored[:, order], box_owners)


def _best_f1(matches: Matches, boxes: int) -> OperatingPoint | None:
    """At IoU 0.5."""
    counted = ~matches.ignored[0]
    scores, true_positive = matches.scores[counted], matches.hits[0, counted]
    if not true_positive.any():
        return None
    thresholds = np.unique(scores[true_positive])
    kept = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    hits = true_positive.sum() - np.searchsorted(np.sort(scores[true_positive]), thresholds)
    best = np.argmax(hits / (kept + boxes))  # half of F1
    return OperatingPoint(float(thresholds[best]), float(hits[best] / kept[best]), float(hits[best] / boxes))
