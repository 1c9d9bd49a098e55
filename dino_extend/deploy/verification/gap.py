"""How two sets of detections differ, in AP and detection by detection, and which causes to blame."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING, survivors
from dino_extend.evaluation.metrics import mean_of_measured, overlaps, score
from dino_extend.evaluation.outcomes import Difference

DEFAULT_TOLERANCE = 1.0  # points of AP
SAME_IOU = 0.7
SAME_SCORE = 0.1
MIN_COMPARED = 10  # where fewer detections are confident, the best this many are compared
SHARE_PER_POINT = 0.05  # of the detections, that may disagree for each point of tolerance
FEW_BOXES = 20  # with fewer, one box that crosses two of AP's ten IoU thresholds moves it by over a point
ROUGH_ALLOWANCE = 5  # times the tolerance

Kind = Literal["graph", "precision", "class order", "preprocessing", "postprocessing"]

MINOR_SHARE = 0.25  # of the greatest harm; less is likely to be the sample's noise...
PLAIN_HARM = 0.15  # ...unless it is this much


@dataclass(frozen=True)
class ClassGap:
    name: str
    boxes: int
    expected_ap: float | None
    found_ap: float | None
    compared: int
    agreeing: int
    rough: bool = False  # only losses count, and more is allowed

    @property
    def change(self) -> float | None:
        """In points of AP."""
        return None if self.expected_ap is None or self.found_ap is None else 100 * (self.found_ap - self.expected_ap)

    @property
    def cost(self) -> float:
        """The points of AP that count against it."""
        return max(0, -(self.change or 0)) if self.rough else abs(self.change or 0)

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.compared if self.compared else None

    def agrees(self, tolerance: float) -> bool:
        """One detection may always differ, so that a rare class does not fail on a single borderline score."""
        return self.compared - self.agreeing <= max(1, SHARE_PER_POINT * self._allowed(tolerance) * self.compared)

    def keeps_ap(self, tolerance: float) -> bool:
        return self.change is None or self.cost <= self._allowed(tolerance) * max(1, FEW_BOXES / self.boxes)

    def within(self, tolerance: float) -> bool:
        return self.keeps_ap(tolerance) and self.agrees(tolerance)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "boxes": self.boxes,
            "reference_AP": self.expected_ap,
            "AP": self.found_ap,
            "compared": self.compared,
            "agreeing": self.agreeing,
            "agreement": self.agreement,
        }

    def _allowed(self, tolerance: float) -> float:
        return tolerance * ROUGH_ALLOWANCE if self.rough else tolerance


@dataclass(frozen=True)
class Gap:
    per_class: list[ClassGap]  # without the background
    differences: list[Difference] = field(repr=False)  # one for each image, the worst first

    @property
    def total(self) -> ClassGap:
        """The mean AP, and the sums of the rest."""
        return ClassGap(
            "All",
            sum(entry.boxes for entry in self.per_class),
            mean_of_measured(entry.expected_ap for entry in self.per_class),
            mean_of_measured(entry.found_ap for entry in self.per_class),
            sum(entry.compared for entry in self.per_class),
            sum(entry.agreeing for entry in self.per_class),
            any(entry.rough for entry in self.per_class),
        )

    @property
    def harm(self) -> float:
        """For ranking causes: the share of detections that disagree, plus the cost in mAP."""
        total = self.total
        per_point = SHARE_PER_POINT if total.rough else 0.01  # even a harmless new size loses some detections
        return (total.compared - total.agreeing) / max(1, total.compared) + per_point * total.cost

    def agrees(self, tolerance: float) -> bool:
        return all(entry.agrees(tolerance) for entry in (*self.per_class, self.total))

    def within(self, tolerance: float) -> bool:
        return self.agrees(tolerance) and all(entry.keeps_ap(tolerance) for entry in self.per_class)


def measure_gap(
    images: ImageSet,
    classes: Sequence[str],
    expected: Sequence[Detections],
    found: Sequence[Detections],
    *,
    rough: bool = False,
) -> Gap:
    """`rough` is for a change that moves every score and box, such as another input size. It asks what is lost."""
    before, after = score(images, expected, classes).listed(), score(images, found, classes).per_class
    pairs = [
        (one.of_classes(list(before)), other.of_classes(list(before)))
        for one, other in zip(expected, found, strict=True)
    ]
    threshold = _threshold([one for one, _ in pairs])
    agreeing, lone = np.zeros((2, len(classes)), dtype=np.int64)
    ranked = []
    for image, (one, other) in enumerate(pairs):
        shared_ids, difference = _still_found(image, one, other) if rough else _paired(image, one, other, threshold)
        np.add.at(agreeing, shared_ids, 1)
        np.add.at(lone, difference.class_ids, 1)
        ranked.append((len(difference.class_ids), _drift(one, other), difference))
    compared = agreeing + lone
    per_class = [
        ClassGap(
            entry.name,
            entry.boxes,
            entry.ap,
            after[class_id].ap,
            int(compared[class_id]),
            int(agreeing[class_id]),
            rough,
        )
        for class_id, entry in before.items()
    ]
    return Gap(per_class, [entry[2] for entry in sorted(ranked, key=lambda entry: entry[:2], reverse=True)])


def _threshold(expected: Sequence[Detections]) -> float:
    best = np.sort(np.concatenate([each.scores[:MIN_COMPARED] for each in expected]))[-MIN_COMPARED:]
    return float(best.min(initial=CONFIDENT))


def _paired(image: int, one: Detections, other: Detections, threshold: float) -> tuple[np.ndarray, Difference]:
    """Pairs the confident detections of either with any of the other's. Gives their labels, and the rest."""
    one, other = one.above(threshold - SAME_SCORE), other.above(threshold - SAME_SCORE)
    lone_one, lone_other = one.scores >= threshold, other.scores >= threshold
    same = (overlaps(one.boxes, other.boxes) >= SAME_IOU) | _within_a_pixel(one, other)
    same &= (one.labels[:, None] == other.labels) & (np.abs(one.scores[:, None] - other.scores) <= SAME_SCORE)
    worth = same * (lone_one[:, None].astype(int) + lone_other)
    first, second = linear_sum_assignment(worth, maximize=True)
    paired = worth[first, second] > 0
    lone_one[first[paired]] = lone_other[second[paired]] = False
    return one.labels[first[paired]], Difference(
        image=image,
        boxes=np.concatenate([one.boxes[lone_one], other.boxes[lone_other]]),
        class_ids=np.concatenate([one.labels[lone_one], other.labels[lone_other]]),
        before=one.above(threshold),
        after=other.above(threshold),
    )


def _within_a_pixel(one: Detections, other: Detections) -> np.ndarray:
    """(one's, other's). A box with no area has no IoU."""
    return np.abs(one.boxes[:, None] - other.boxes).max(axis=2) < 1


def _still_found(image: int, one: Detections, other: Detections) -> tuple[np.ndarray, Difference]:
    """The labels of the confident detections that `other` still makes, and the rest."""
    confident, others = one.above(CONFIDENT), other.above(SURVIVING)
    is_same = _within_a_pixel(confident, others) & (confident.labels[:, None] == others.labels)
    kept = survivors(confident, others) | is_same.any(1)
    lost = confident[~kept]
    return confident.labels[kept], Difference(image, lost.boxes, lost.labels, confident, others)


def _drift(one: Detections, other: Detections) -> float:
    """Ranks images whose detections all agree."""
    count = min(len(one), len(other))
    return float(np.abs(one.scores[:count] - other.scores[:count]).sum())


@dataclass(frozen=True)
class Cause:
    kind: Kind
    factor: str | None  # such as "BGR"
    problem: str
    fix: str
    fatal: bool = False  # wrong whatever these images show

    @property
    def title(self) -> str:
        return f"{self.kind} ({self.factor})" if self.factor else self.kind

    def __str__(self) -> str:
        return f"{self.title}: {self.problem} {self.fix}"


@dataclass(frozen=True)
class Trial:
    """The cost of one suspected cause, with everything else correct."""

    cause: Cause
    gap: Gap

    @property
    def images(self) -> int:
        return len(self.gap.differences)


def blame(trials: Sequence[Trial], tolerance: float, *, at_least_one: bool) -> list[Cause]:
    """The causes that exceed the tolerance alone, worst first. If none does, `at_least_one` blames them together."""
    ranked = sorted(_without_gains(trials), key=lambda trial: -trial.gap.harm)
    notable = [trial for trial in ranked if trial.gap.harm >= min(PLAIN_HARM, MINOR_SHARE * ranked[0].gap.harm)]
    guilty = [trial for trial in notable if not trial.gap.within(tolerance)]
    return [trial.cause for trial in guilty or (notable if at_least_one else [])]


def _without_gains(trials: Sequence[Trial]) -> Sequence[Trial]:
    """Any new size or shape loses some detections. One that raises mAP is not at fault while another lowers it."""
    totals = [trial.gap.total for trial in trials]
    if not any(total.cost for total in totals):
        return trials
    return [trial for trial, total in zip(trials, totals, strict=True) if not (total.rough and (total.change or 0) > 0)]
