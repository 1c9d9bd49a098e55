"""COCO average precision. The tests check it against pycocotools."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from dino_extend.core.classes import is_background, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Table
from dino_extend.core.progress import working
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.matching import Matches, match_classes, overlaps

SAME_OBJECT_IOU = 0.5
RECALLS = np.linspace(0, 1, 101)  # COCO's

NOT_MEASURED = "not measured"


def best_overlap(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each box's highest IoU with any of `others`."""
    return overlaps(boxes, others).max(axis=1, initial=0)


def match(
    found: Detections, boxes: np.ndarray, class_ids: np.ndarray | None = None, *, same_class: bool = True
) -> np.ndarray:
    """For each box, the index of its detection or -1. With `class_ids`, the classes must agree, or else differ.

    As in COCO, each detection in turn, best first, takes the unmatched box that it overlaps most.
    """
    overlap = overlaps(found.boxes, boxes)
    if class_ids is not None:
        overlap = overlap * ((found.labels[:, None] == class_ids) == same_class)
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
        listed = [entry for entry in self.listed().values() if entry.ap is not None]
        note = without_boxes([entry.name for entry in self.listed().values() if entry.ap is None])
        lines = [(entry.name, entry.boxes, points(entry.ap), points(entry.ap50)) for entry in listed]
        total = ("Mean", sum(entry.boxes for entry in self.per_class), points(self.mAP), points(self.mAP50))
        table = Table(["Class", "Boxes", "AP", "AP50"], [*lines, total], note=note)
        hint = "These have the most boxes. results.json has every class."
        return [table.shortened(hint, [-entry.boxes for entry in listed], totals=1)]


def without_boxes(names: Sequence[str]) -> str:
    """In place of a row for each of these classes."""
    return f"AP is {NOT_MEASURED} for the classes without boxes: {short_list(names, 3)}." if names else ""


def points(fraction: float | None) -> str:
    """A metric from 0 to 1 as tables show it."""
    return NOT_MEASURED if fraction is None else f"{100 * fraction:.1f}"


def mean_of_measured(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


@working("Scoring")
def score(images: ImageSet, detections: Sequence[Detections], classes: Sequence[str]) -> Scores:
    """AP over IoU 0.5 to 0.95 for each class, on the images that are labelled for it."""
    per_class = [ClassScore(name, 0) for name in classes]
    for class_id, matches in match_classes(images, detections).items():
        per_class[class_id] = _class_score(classes[class_id], matches)
    return Scores(per_class)


def _class_score(name: str, matches: Matches) -> ClassScore:
    boxes = len(matches.box_owners)
    # (10 IoU thresholds, 101 recalls)
    precision = np.array(
        [_precisions(hits[~ignored], boxes) for hits, ignored in zip(matches.hits, matches.ignored, strict=True)]
    )
    curve, best = tuple(precision[0].tolist()), _best_f1(matches, boxes)
    return ClassScore(name, boxes, float(precision.mean()), float(precision[0].mean()), curve, best, matches)


def _precisions(hits: np.ndarray, boxes: int) -> np.ndarray:
    """For each of RECALLS, the best precision at that recall or above, which is always at a true positive."""
    ranks = np.flatnonzero(hits) + 1
    found = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate((found / ranks)[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(found / boxes, RECALLS)]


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
