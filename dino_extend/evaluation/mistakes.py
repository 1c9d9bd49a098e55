"""A model's mistakes at its thresholds, by kind, with the AP that each kind costs. The kinds follow TIDE.

Bolya et al., "TIDE: A General Toolbox for Identifying Object Detection Errors", 2020.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.files import printable
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, Scores, match, score

Kind = Literal["missed", "false_positive", "poor_box", "confused"]
TITLES: dict[Kind, str] = {
    "missed": "Missed objects",
    "false_positive": "False positives",
    "poor_box": "Poor boxes",
    "confused": "Confused classes",
}
NEAR_IOU = 0.1  # below this, a detection is not of that object at all


class Box(NamedTuple):
    class_id: int
    corners: tuple[float, ...]  # left, top, right, bottom in pixels
    score: float | None = None  # None for a label

    @staticmethod
    def labelled(images: ImageSet, index: int) -> "Box":
        """`index` is among the boxes of all the images."""
        return Box(int(images.class_ids[index]), tuple(images.boxes[index].tolist()))

    @staticmethod
    def detected(found: Detections, index: int) -> "Box":
        return Box(int(found.labels[index]), tuple(found.boxes[index].tolist()), float(found.scores[index]))

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        scored = {} if self.score is None else {"score": round(self.score, 4)}
        return {"class": classes[self.class_id], "box": [round(side, 2) for side in self.corners], **scored}


@dataclass(frozen=True)
class Mistake:
    kind: Kind
    image: int
    label: Box | None  # None for a false positive
    detection: Box | None  # of a missed object, the best one under the threshold, if it has any
    rank: int | None  # that detection's place among those of its image

    @property
    def severity(self) -> float:
        """How sure the model was, and wrongly."""
        found = (self.detection and self.detection.score) or 0.0
        return 1 - found if self.kind == "missed" else found

    def caption(self, classes: Sequence[str]) -> str:
        name = classes[box.class_id] if (box := self.label or self.detection) else ""
        if not self.detection:
            return f"{name}, not detected"
        other = f" as {classes[self.detection.class_id]}" if self.kind == "confused" else ""
        value = f"{self.detection.score:.2f}".replace("0.00", "under 0.01")
        return f"{name}{other}, scoring {value}"

    def to_json(self, images: ImageSet, classes: Sequence[str]) -> dict[str, Any]:
        label, detection = (box and box.to_json(classes) for box in (self.label, self.detection))
        return {"kind": self.kind, "image": printable(images.path(self.image)), "label": label, "detection": detection}


@dataclass(frozen=True)
class Mistakes:
    images: ImageSet
    classes: Sequence[str]
    scores: Scores
    by_kind: dict[Kind, list[Mistake]]  # the costliest kind first, and the worst mistake first in each
    costs: dict[Kind, float]  # what mean AP50 would gain without that kind alone

    def __iter__(self) -> Iterator[Mistake]:
        return (mistake for each in self.by_kind.values() for mistake in each)

    def kinds_json(self) -> dict[str, Any]:
        return {kind: {"count": len(each), "AP50_cost": self.costs[kind]} for kind, each in self.by_kind.items()}


def find_mistakes(
    images: ImageSet, detections: Sequence[Detections], classes: Sequence[str], thresholds: np.ndarray
) -> Mistakes:
    """`thresholds` is by class id. A class with an infinite one, or without boxes, is left out."""
    class_ids = np.flatnonzero(np.isfinite(thresholds) & (images.box_counts() > 0)).tolist()
    images, detections = images.with_classes(class_ids), [found.of_classes(class_ids) for found in detections]
    by_image = [list(_mistakes(images, index, found, thresholds)) for index, found in enumerate(detections)]
    scores, by_kind, costs = score(images, detections, classes), {}, {}
    for kind in TITLES:
        own = [[mistake for mistake in each if mistake.kind == kind] for each in by_image]
        by_kind[kind] = sorted((mistake for each in own for mistake in each), key=lambda mistake: -mistake.severity)
        without = score(images, list(map(_corrected, detections, own)), classes) if by_kind[kind] else scores
        costs[kind] = max(0.0, (without.mAP50 or 0) - (scores.mAP50 or 0))
    order = sorted(TITLES, key=lambda kind: -costs[kind])
    return Mistakes(images, classes, scores, {kind: by_kind[kind] for kind in order}, costs)


def is_open(images: ImageSet, index: int, found: Detections) -> np.ndarray:
    """(detections,) whether the labels leave open that an object without a box is there."""
    span = images.span(index)
    crowd = images.crowd[span]
    inside = overlaps(found.boxes, images.boxes[span][crowd], crowd=True) >= SAME_OBJECT_IOU
    in_crowd = (inside & (found.labels[:, None] == images.class_ids[span][crowd])).any(axis=1)
    return in_crowd | (images.coverage[index, found.labels] != Coverage.COMPLETE)


def _mistakes(images: ImageSet, index: int, found: Detections, thresholds: np.ndarray) -> Iterator[Mistake]:
    """An object and a detection are each in one mistake at most."""
    objects = np.arange(images.starts[index], images.starts[index + 1])[~images.crowd[images.span(index)]]
    boxes, class_ids = images.boxes[objects], images.class_ids[objects]
    is_kept, partners = found.scores >= thresholds[found.labels], match(found, boxes, class_ids)
    is_free = ~np.append(is_kept, False)[partners]  # (objects,)
    is_spare = is_kept & ~np.isin(np.arange(len(found)), partners) & ~is_open(images, index, found)
    overlap, same_class = overlaps(found.boxes, boxes), found.labels[:, None] == class_ids
    for rank in np.flatnonzero(is_spare).tolist():
        is_repeat = (overlap[rank] * same_class[rank] >= SAME_OBJECT_IOU).any()
        fits = overlap[rank] * is_free * (overlap[rank] >= np.where(same_class[rank], NEAR_IOU, SAME_OBJECT_IOU))
        if is_repeat or not fits.any():
            yield Mistake("false_positive", index, None, Box.detected(found, rank), rank)
            continue
        is_free[best := fits.argmax()] = False
        kind: Kind = "poor_box" if same_class[rank, best] else "confused"
        yield Mistake(kind, index, Box.labelled(images, objects[best]), Box.detected(found, rank), rank)
    for missed, partner in zip(objects[is_free].tolist(), partners[is_free].tolist(), strict=True):
        faint = (Box.detected(found, partner), partner) if partner >= 0 else (None, None)
        yield Mistake("missed", index, Box.labelled(images, missed), *faint)


def _corrected(found: Detections, mistakes: Sequence[Mistake]) -> Detections:
    """A wrong detection keeps its score and takes its object's box and class. A missed object scores 1."""
    labels = [(one.label, 1.0 if one.kind == "missed" else one.severity) for one in mistakes if one.label]
    right = Detections(
        np.array([label.corners for label, _ in labels], np.float32).reshape(-1, 4),
        np.array([value for _, value in labels], np.float32),
        np.array([label.class_id for label, _ in labels], np.int64),
    )
    fainter = match(found, right.boxes, right.labels)  # these would become duplicates
    gone = [*(one.rank for one in mistakes if one.rank is not None), *fainter[fainter >= 0]]
    return Detections.join([found[~np.isin(np.arange(len(found)), gone)], right])
