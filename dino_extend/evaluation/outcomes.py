"""Confusion counts for two models, and the objects that only one of them detects."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING, confident_detections, survivors
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, ClassScore, best_overlap, match, overlaps

NOTHING = -1
Confusion = Counter[tuple[int, int]]  # (ground-truth class id, detected class id) -> objects; either may be NOTHING


@dataclass(frozen=True)
class Difference:
    """Objects in one image that only one of the two models detects."""

    image: int
    boxes: np.ndarray  # (objects, 4)
    class_ids: np.ndarray  # (objects,)
    before: Detections  # each model's detections at those places
    after: Detections


@dataclass(frozen=True)
class Outcomes:
    before: Confusion  # each model at its own best thresholds
    after: Confusion
    gained: list[Difference]
    lost: list[Difference]


def find_outcomes(comparison: Comparison) -> Outcomes:
    images, class_count = comparison.images, len(comparison.classes)
    old_thresholds = _thresholds({change.class_id: change.before for change in comparison.old}, class_count)
    new_thresholds = _thresholds({change.class_id: change.after for change in comparison.changes}, class_count)
    old_ids, new_ids = ([change.class_id for change in changes] for changes in (comparison.old, comparison.new))
    before = [found.of_classes(old_ids) for found in comparison.before]
    forgotten = forgotten_objects(images, before, comparison.after, new_ids)
    # Old classes use the same thresholds for gains as for losses. A new class may be correct at low scores.
    gaining, shown = new_thresholds.copy(), new_thresholds.copy()
    gaining[old_ids], shown[old_ids] = CONFIDENT, SURVIVING
    outcomes = Outcomes(Counter(), Counter(), [], [])
    for index, (old, new, lost) in enumerate(zip(before, comparison.after, forgotten, strict=True)):
        _tally(outcomes.before, images, index, old.above(old_thresholds[old.labels]))
        _tally(outcomes.after, images, index, new.above(new_thresholds[new.labels]))
        boxes, class_ids = _objects(images, index)
        seen = old.above(SURVIVING), new.above(shown[new.labels])
        gained = (match(new.above(gaining[new.labels]), boxes, class_ids) >= 0) & (match(seen[0], boxes, class_ids) < 0)
        outcomes.gained.extend(_difference(index, boxes[gained], class_ids[gained], *seen))
        outcomes.lost.extend(_difference(index, lost.boxes, lost.labels, *seen))
    return outcomes


def _thresholds(scores: dict[int, ClassScore], class_count: int) -> np.ndarray:
    """By class id. A class that is not listed, such as the background, gets an infinite threshold."""
    thresholds = np.full(class_count, np.inf, dtype=np.float32)
    for class_id, entry in scores.items():
        thresholds[class_id] = entry.best_f1.threshold if entry.best_f1 else CONFIDENT
    return thresholds


def _objects(images: ImageSet, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The boxes and class ids that count towards AP."""
    span = images.span(index)
    counted = ~images.crowd[span] & (images.coverage[index, images.class_ids[span]] != Coverage.UNLABELLED)
    return images.boxes[span][counted], images.class_ids[span][counted]


def _tally(confusion: Confusion, images: ImageSet, index: int, found: Detections) -> None:
    """Add one image to `confusion`."""
    boxes, class_ids = _objects(images, index)
    partners = match(found, boxes, class_ids)
    right = partners >= 0
    confusion.update((class_id, class_id) for class_id in class_ids[right].tolist())
    # Only then may a detection be paired with an object of another class.
    spare = _without(found, partners)
    partners = match(spare, boxes[~right])
    detected = np.append(spare.labels, NOTHING)[partners]
    confusion.update(zip(class_ids[~right].tolist(), detected.tolist(), strict=True))
    # A second label on an object that has its right one is a confusion too.
    spare = _without(spare, partners)
    seconds = match(spare, boxes[right], class_ids[right], same_class=False)
    confusion.update(
        zip(class_ids[right][seconds >= 0].tolist(), spare.labels[seconds[seconds >= 0]].tolist(), strict=True)
    )
    confusion.update((NOTHING, class_id) for class_id in _false_positives(images, index, _without(spare, seconds)))


def _without(found: Detections, partners: np.ndarray) -> Detections:
    return found[~np.isin(np.arange(len(found)), partners)]


def _false_positives(images: ImageSet, index: int, unpaired: Detections) -> Sequence[int]:
    """An unmatched detection is no false positive in a crowd of its class, or where that class is unlabelled."""
    span = images.span(index)
    crowd = images.crowd[span]
    inside = overlaps(unpaired.boxes, images.boxes[span][crowd], crowd=True) >= SAME_OBJECT_IOU
    in_crowd = (inside & (unpaired.labels[:, None] == images.class_ids[span][crowd])).any(axis=1)
    return unpaired.labels[~in_crowd & (images.coverage[index, unpaired.labels] != Coverage.UNLABELLED)].tolist()


def _difference(
    index: int, boxes: np.ndarray, class_ids: np.ndarray, before: Detections, after: Detections
) -> list[Difference]:
    if not len(class_ids):
        return []
    nearby = (found[best_overlap(found.boxes, boxes) >= SAME_OBJECT_IOU] for found in (before, after))
    return [Difference(index, boxes, class_ids, *nearby)]


def forgotten_objects(
    images: ImageSet, before: Sequence[Detections], after: Sequence[Detections], new_ids: Sequence[int]
) -> list[Detections]:
    """For each image, with the old model's scores. `before` must hold no background detections."""
    covered = (images.coverage == Coverage.COMPLETE) & (images.box_counts() > 0)  # (images, classes)
    return [
        _forgotten(images, index, confident_detections(images, index, old, new_ids), new, covered[index])
        for index, (old, new) in enumerate(zip(before, after, strict=True))
    ]


def _forgotten(images: ImageSet, index: int, confident: Detections, new: Detections, covered: np.ndarray) -> Detections:
    span = images.span(index)
    boxes, class_ids = (column[span][~images.crowd[span]] for column in (images.boxes, images.class_ids))
    partners = match(confident, boxes, class_ids)
    lost = (partners >= 0) & (match(new.above(SURVIVING), boxes, class_ids) < 0)

    # Where the labels do not cover a class, the old model's detections serve as its ground truth.
    uncovered = confident[~covered[confident.labels]]
    unboxed = uncovered[best_overlap(uncovered.boxes, boxes) < SAME_OBJECT_IOU]
    gone = unboxed[~survivors(unboxed, new)]
    scores = np.concatenate([confident.scores[partners[lost]], gone.scores])
    return Detections(np.vstack([boxes[lost], gone.boxes]), scores, np.concatenate([class_ids[lost], gone.labels]))
