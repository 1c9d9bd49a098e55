"""Two models on the same images: what was learnt and what was forgotten."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from operator import attrgetter
from textwrap import fill
from typing import Any, Literal

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Table
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.metrics import (
    NOT_MEASURED,
    ClassScore,
    best_overlap,
    match,
    mean_of_measured,
    points,
    score,
)

CONFIDENT = 0.4
SURVIVING = 0.3  # lower, so that a small change in a score near CONFIDENT does not count as a loss
MISTAKEN_IOU = 0.7

FORMAT_VERSION = 1
SHOWN_CLASSES = 12  # longer lists are cut short or folded away
AGREEMENT_NOTE = (
    "Agreement is not accuracy. Where an old class has no boxes, it counts how many of the old model's detections "
    f"that score {CONFIDENT} or more the new model still makes, at {SURVIVING} or more. Label some to measure AP."
)


@dataclass(frozen=True)
class Agreement:
    confident: int
    survived: int

    @property
    def share(self) -> float:
        return self.survived / self.confident


def agreement(
    images: ImageSet,
    before: Sequence[Detections],
    after: Sequence[Detections],
    class_ids: Sequence[int],
    new_ids: Sequence[int],
) -> dict[int, Agreement]:
    """For each of `class_ids` that the old model detects confidently."""
    confident, survived = np.zeros((2, images.coverage.shape[1]), dtype=np.int64)
    for index in range(len(images) if class_ids else 0):
        old = confident_detections(images, index, before[index].of_classes(class_ids), new_ids)
        np.add.at(confident, old.labels, 1)
        np.add.at(survived, old.labels, survivors(old, after[index]))
    return {
        class_id: Agreement(int(confident[class_id]), int(survived[class_id]))
        for class_id in class_ids
        if confident[class_id]
    }


def confident_detections(images: ImageSet, index: int, found: Detections, new_ids: Sequence[int]) -> Detections:
    """Leaves out detections on ground truth of a new class: those are the old model's false positives."""
    span = images.span(index)
    new_objects = images.boxes[span][np.isin(images.class_ids[span], new_ids) & ~images.crowd[span]]
    confident = found.above(CONFIDENT)
    return confident[best_overlap(confident.boxes, new_objects) < MISTAKEN_IOU]


def survivors(old: Detections, new: Detections) -> np.ndarray:
    """Which of `old` are still detected, in the same place and with the same class."""
    return match(new.above(SURVIVING), old.boxes, old.labels) >= 0


@dataclass(frozen=True)
class ClassChange:
    class_id: int
    status: Literal["old", "new", "removed"]
    before: ClassScore  # a new class has no metrics here
    after: ClassScore
    agreement: Agreement | None  # only where AP cannot be measured

    row = property(attrgetter("class_id"))  # the older name

    @property
    def name(self) -> str:
        return self.after.name

    @property
    def drop(self) -> float | None:
        """Points lost, of AP or else of agreement; negative for a gain; None if neither can be measured."""
        if self.before.ap is not None and self.after.ap is not None:
            return 100 * (self.before.ap - self.after.ap)
        if self.status == "removed":
            return 100.0
        return None if self.agreement is None else 100 - 100 * self.agreement.share

    @property
    def loss_unit(self) -> str:
        """What `drop` counts."""
        if self.before.ap is not None:
            return "points of AP"
        return "points, since the class is gone" if self.status == "removed" else "points of agreement"

    @property
    def threshold(self) -> float | None:
        """The score with the best F1, rounded down so that it keeps the detection that set it."""
        return None if self.after.best_f1 is None else int(self.after.best_f1.threshold * 1000) / 1000

    def cells(self) -> list[str]:
        """Its row of the table."""
        change = "" if self.drop is None or self.after.ap is None else signed(-self.drop)
        threshold = "" if self.threshold is None else f"{self.threshold:.3f}"
        before = "" if self.status == "new" else points(self.before.ap)
        return [self.name, self.status, str(self.after.boxes), before, points(self.after.ap), change, threshold]

    def to_json(self) -> dict[str, Any]:
        return {
            "row": self.class_id,
            "name": self.name,
            "status": self.status,
            "boxes": self.after.boxes,
            "before": {"AP": self.before.ap, "AP50": self.before.ap50},
            "after": {"AP": self.after.ap, "AP50": self.after.ap50},
            "agreement": self.agreement and {**asdict(self.agreement), "share": self.agreement.share},
            "drop_points": self.drop,
            "suggested_threshold": self.threshold,
        }


@dataclass(frozen=True)
class Comparison(Displayed):
    changes: list[ClassChange]  # in class id order, without background classes
    classes: list[str] = field(repr=False)
    images: ImageSet = field(repr=False)
    before: Sequence[Detections] = field(repr=False)
    after: Sequence[Detections] = field(repr=False)
    history: Sequence[dict[str, Any]] = field(repr=False)
    input_sizes: tuple[Preprocessing, Preprocessing] | None = None  # before and after

    @property
    def old(self) -> list[ClassChange]:
        return [change for change in self.changes if change.status != "new"]

    @property
    def new(self) -> list[ClassChange]:
        return [change for change in self.changes if change.status == "new"]

    @property
    def worst(self) -> ClassChange | None:
        """The old class that lost most, if any lost."""
        losers = [change for change in self.old if change.drop is not None and change.drop > 0]
        return max(losers, key=lambda change: change.drop or 0, default=None)

    @property
    def worst_drop(self) -> float:
        """In points of AP, or of agreement where a class has no boxes; 0 if no class lost."""
        return (self.worst.drop or 0.0) if self.worst else 0.0

    @property
    def selection_score(self) -> float:
        """Mean AP of the new classes, less the mean loss of the old ones, on AP's scale of 0 to 1.

        A gain in one old class does not offset a loss in another. If no new class is measured, mAP is used instead.
        """
        learnt = mean_of_measured(change.after.ap for change in self.new)
        if learnt is None:
            learnt = mean_of_measured(change.after.ap for change in self.changes)
        forgotten = mean_of_measured(max(change.drop, 0) for change in self.old if change.drop is not None)
        return (learnt or 0.0) - (forgotten or 0.0) / 100

    def means(self) -> dict[str, float | None]:
        return {
            "old_mAP_before": mean_of_measured(change.before.ap for change in self.old),
            "old_mAP_after": mean_of_measured(change.after.ap for change in self.old),
            "new_mAP": mean_of_measured(change.after.ap for change in self.new),
            "mAP": mean_of_measured(change.after.ap for change in self.changes),
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "images": len(self.images),
            **self.means(),
            "worst_drop_points": self.worst_drop,
            "selection_score": self.selection_score,
            "per_class": [change.to_json() for change in self.changes],
            "history": list(self.history),
        }

    def _paragraphs(self) -> list[object]:
        headers = ["Class", "Status", "Boxes", "AP before", "AP after", "Change", "Threshold"]
        unmeasured = [change for change in self.changes if change.status == "old" and change.after.ap is None]
        left_out = {change.class_id for change in unmeasured[SHOWN_CLASSES:]}
        lines = [change.cells() for change in self.changes if change.class_id not in left_out]
        if left_out:
            lines.append([f"{len(left_out)} more", "old", "0", NOT_MEASURED, NOT_MEASURED, "", ""])
        means = self.means()
        before, after = means["old_mAP_before"], means["old_mAP_after"]
        if before is not None and after is not None:
            lines.append(["Mean of old", "", "", points(before), points(after), signed(100 * (after - before)), ""])
        return [Table(headers, lines), *self._agreement()]

    def _agreement(self) -> list[object]:
        lines = [
            (change.name, found.confident, found.survived, f"{found.share:.1%}")
            for change in self.old
            if (found := change.agreement)
        ]
        headers = ["Old class without boxes", "Confident before", "Still found", "Agreement"]
        return [Table(headers, lines), fill(AGREEMENT_NOTE, 100)] if lines else []


def signed(change: float) -> str:
    """A change in points as tables show it."""
    return f"{change:+z.1f}"


def compare_detections(
    images: ImageSet,
    classes: Sequence[str],
    before: Sequence[Detections],
    after: Sequence[Detections],
    old_ids: Sequence[int],
    history: Sequence[dict[str, Any]] = (),
    removed_ids: Sequence[int] = (),
) -> Comparison:
    """Compare two models' detections, both labelled with indices into `classes`.

    `old_ids` are the classes that the first model knew, and `removed_ids` those of them that the second lacks.
    `history` holds {"epoch": number, "ap": {name: AP from 0 to 1, or None}} for the report to draw.
    """
    then = score(images, before, classes).per_class if len(old_ids) else []
    now = score(images, after, classes).listed()
    new_ids = [class_id for class_id in now if class_id not in old_ids]
    unmeasured = [class_id for class_id in now if class_id in old_ids and now[class_id].ap is None]
    agreements = agreement(images, before, after, unmeasured, new_ids)
    changes = [
        ClassChange(class_id, "new", ClassScore(entry.name, entry.boxes), entry, None)
        if class_id in new_ids
        else ClassChange(
            class_id, "removed" if class_id in removed_ids else "old", then[class_id], entry, agreements.get(class_id)
        )
        for class_id, entry in now.items()
    ]
    return Comparison(changes, list(classes), images, before, after, history)
