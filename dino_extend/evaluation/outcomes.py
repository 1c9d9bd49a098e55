"""What became of each object under two models."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.forgotten import forgotten_objects
from dino_extend.evaluation.matching import SAME_OBJECT_IOU, best_overlap, match, overlaps
from dino_extend.evaluation.metrics import ClassScore

NOTHING = -1
Confusion = Counter[tuple[int, int]]  # (labelled row, detected row) -> objects; either row may be NOTHING


@dataclass(frozen=True)
class Difference:
    """Objects in one picture that only one of the two models finds."""

    picture: int
    boxes: np.ndarray  # (objects, 4)
    rows: np.ndarray  # (objects,)
    before: Detections  # what each model sees at those places
    after: Detections


@dataclass(frozen=True)
class Outcomes:
    before: Confusion  # each model at its own best thresholds
    after: Confusion
    gained: list[Difference]
    lost: list[Difference]


def find_outcomes(comparison: Comparison) -> Outcomes:
    images, row_count = comparison.images, len(comparison.classes)
    old_thresholds = _thresholds({change.row: change.before for change in comparison.old}, row_count)
    new_thresholds = _thresholds({change.row: change.after for change in comparison.changes}, row_count)
    old_rows, new_rows = ([change.row for change in changes] for changes in (comparison.old, comparison.new))
    before = [found.of_rows(old_rows) for found in comparison.before]
    forgotten = forgotten_objects(images, before, comparison.after, new_rows)
    # An old class gains an object by the rule that loses one. A new one may be right at low scores.
    gaining, shown = new_thresholds.copy(), new_thresholds.copy()
    gaining[old_rows], shown[old_rows] = CONFIDENT, SURVIVING
    outcomes = Outcomes(Counter(), Counter(), [], [])
    for index, (old, new, lost) in enumerate(zip(before, comparison.after, forgotten, strict=True)):
        _tally(outcomes.before, images, index, old.above(old_thresholds[old.rows]))
        _tally(outcomes.after, images, index, new.above(new_thresholds[new.rows]))
        boxes, rows = _objects(images, index)
        seen = old.above(SURVIVING), new.above(shown[new.rows])
        gained = (match(new.above(gaining[new.rows]), boxes, rows) >= 0) & (match(seen[0], boxes, rows) < 0)
        outcomes.gained.extend(_difference(index, boxes[gained], rows[gained], *seen))
        outcomes.lost.extend(_difference(index, lost.boxes, lost.rows, *seen))
    return outcomes


def _thresholds(scores: dict[int, ClassScore], row_count: int) -> np.ndarray:
    """By row. Rows that are not listed, such as background, let nothing through."""
    thresholds = np.full(row_count, np.inf, dtype=np.float32)
    for row, entry in scores.items():
        thresholds[row] = entry.best_f1.threshold if entry.best_f1 else CONFIDENT
    return thresholds


def _objects(images: ImageSet, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The boxes and rows that count towards AP."""
    span = images.span(index)
    counted = ~images.crowd[span] & (images.coverage[index, images.rows[span]] != Coverage.UNLABELLED)
    return images.boxes[span][counted], images.rows[span][counted]


def _tally(confusion: Confusion, images: ImageSet, index: int, found: Detections) -> None:
    """Add one picture to `confusion`."""
    boxes, rows = _objects(images, index)
    partners = match(found, boxes, rows)
    right = partners >= 0
    confusion.update((row, row) for row in rows[right].tolist())
    # Only then may a detection be paired with an object of another class.
    spare = _without(found, partners)
    partners = match(spare, boxes[~right])
    detected = np.append(spare.rows, NOTHING)[partners]
    confusion.update(zip(rows[~right].tolist(), detected.tolist(), strict=True))
    confusion.update((NOTHING, row) for row in _false_rows(images, index, _without(spare, partners)))


def _without(found: Detections, partners: np.ndarray) -> Detections:
    return found[~np.isin(np.arange(len(found)), partners)]


def _false_rows(images: ImageSet, index: int, unpaired: Detections) -> Sequence[int]:
    """An unpaired detection is no mistake in a crowd of its class, or where nobody labelled that class."""
    span = images.span(index)
    crowd = images.crowd[span]
    inside = overlaps(unpaired.boxes, images.boxes[span][crowd], crowd=True) >= SAME_OBJECT_IOU
    in_crowd = (inside & (unpaired.rows[:, None] == images.rows[span][crowd])).any(axis=1)
    return unpaired.rows[~in_crowd & (images.coverage[index, unpaired.rows] != Coverage.UNLABELLED)].tolist()


def _difference(
    index: int, boxes: np.ndarray, rows: np.ndarray, before: Detections, after: Detections
) -> list[Difference]:
    if not len(rows):
        return []
    nearby = (found[best_overlap(found.boxes, boxes) >= SAME_OBJECT_IOU] for found in (before, after))
    return [Difference(index, boxes, rows, *nearby)]
