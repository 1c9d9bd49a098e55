"""Two models on the same images: what was learnt and what was forgotten."""

import json
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from textwrap import fill
from typing import Any

from dino_extend.core.detections import Detections
from dino_extend.core.display import SHORT_ROWS, Displayed, Table
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING, agreement
from dino_extend.evaluation.bootstrap import CONFIDENCE, RESAMPLES, SEED, Interval, Intervals, bootstrap
from dino_extend.evaluation.class_change import INTERVAL_TITLE, ClassChange, interval_text, signed
from dino_extend.evaluation.conditions import leak_note, leaks_json, size_note
from dino_extend.evaluation.double_labels import DoubleLabel, find_double_labels
from dino_extend.evaluation.held_out import HeldOut
from dino_extend.evaluation.learning import Learning, judge_learning
from dino_extend.evaluation.metrics import ClassScore, mean_of_measured, points, score, without_boxes
from dino_extend.evaluation.verdict import SPEC_ADVICE, Advice, Status, Verdict, judge

FORMAT_VERSION = 1
SHOWN_CLASSES = 12  # longer lists are cut short or folded away
AGREEMENT_NOTE = (
    "Agreement is not accuracy. Where an old class has no boxes, it counts how many of the old model's detections "
    f"that score {CONFIDENT} or more the new model still makes, at {SURVIVING} or more. Label some to measure AP."
)


@dataclass(frozen=True)
class Comparison(Displayed):
    changes: list[ClassChange]  # in class id order, without background classes
    classes: list[str] = field(repr=False)
    images: ImageSet = field(repr=False)
    before: Sequence[Detections] = field(repr=False)
    after: Sequence[Detections] = field(repr=False)
    history: Sequence[dict[str, Any]] = field(repr=False)
    input_sizes: tuple[Preprocessing, Preprocessing] | None = None  # before and after
    same_weights: Collection[int] = ()  # the ids of the classes whose outputs cannot differ on the same input
    held_out: HeldOut | None = field(default=None, repr=False)
    leaked: Sequence[Path] = field(default=(), repr=False)  # images that training saw, which are left out
    measures_seen: bool = False  # training saw them all, so they are not
    folds: int | None = None  # if the images are the training images, each scored by a model that lacked it
    advice: Advice = field(default=SPEC_ADVICE, repr=False)

    def recorded_at(self, epoch: int) -> "Comparison":
        """With its own AP as the history's last entry. A resumed run may repeat epochs, so theirs are dropped."""
        earlier = [entry for entry in self.history if entry["epoch"] < epoch]
        ap = {change.name: change.after.ap for change in self.changes}
        return replace(self, history=[*earlier, {"epoch": epoch, "ap": ap}])

    @cached_property
    def intervals(self) -> Intervals:
        """Computed on first use, as training makes a comparison at every validation and needs none of these."""
        before = {change.class_id: change.before.matches for change in self.old if change.before.matches}
        after = {change.class_id: change.after.matches for change in self.changes if change.after.matches}
        return bootstrap(len(self.images), before, after)

    @cached_property
    def verdict(self) -> Verdict | None:
        """Whether the old classes were kept; None if there are none."""
        return judge(self) if self.old else None

    @cached_property
    def learning(self) -> Learning | None:
        """Whether the new classes were learnt; None if there are none."""
        return judge_learning(self) if self.new else None

    @property
    def failures(self) -> list[str]:
        """A line if old classes were lost, and one if a new class was not learnt."""
        verdict, learning = self.verdict, self.learning
        lost = [verdict] if verdict and verdict.status is Status.LOST else []
        failed: list[Verdict | Learning] = [*lost, *([learning] if learning and learning.failed else [])]
        return [f"{each.headline}. {each.reasons[0]}" for each in failed]

    @property
    def leak_note(self) -> str:
        folded = f"The metrics are from {self.folds}-fold cross-validation on the training images."
        return folded if self.folds else leak_note(self.leaked, self.measures_seen)

    @property
    def identical_ids(self) -> Collection[int]:
        return self.same_weights if self.input_sizes and self.input_sizes[0] == self.input_sizes[1] else ()

    @property
    def old_outputs_identical(self) -> bool:
        return bool(self.identical_ids) and all(change.class_id in self.identical_ids for change in self.old)

    @cached_property
    def double_labels(self) -> list[DoubleLabel]:
        """Only an add-on can replace a label, so they are looked for only beside a frozen base."""
        new_ids, old_ids = ([change.class_id for change in changes] for changes in (self.new, self.old))
        return find_double_labels(self.images, self.classes, self.after, new_ids * bool(self.same_weights), old_ids)

    @property
    def double_label_note(self) -> str:
        if not self.double_labels:
            return ""
        pairs = (f"{each.name}={','.join(each.also)}" for each in self.double_labels)
        options = " ".join(f"--replace-label {shlex.quote(pair)}" for pair in pairs)
        entries = json.dumps({each.name: list(each.also) for each in self.double_labels}, ensure_ascii=False)
        return (
            f"{' '.join(map(str, self.double_labels))} To keep only the new label, set model.class_replaces: {entries} "
            f"and run `train` again, or run `dino-extend remap MODEL {options}`."
        )

    @property
    def sizes_differ(self) -> bool:
        return len({side.size_text for side in self.input_sizes or ()}) > 1

    @property
    def size_note(self) -> str:
        return size_note(*self.input_sizes) if self.input_sizes else ""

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
        intervals, verdict = self.intervals, self.verdict
        per_class = [
            change.to_json() | {"change_interval_points": _bounds(intervals.per_class.get(change.class_id))}
            for change in self.changes
        ]
        return {
            "format_version": FORMAT_VERSION,
            "verdict": verdict and verdict.to_json(),
            "learning": self.learning and self.learning.to_json(),
            "images": len(self.images),
            **leaks_json(self.leaked, self.measures_seen),
            "cross_validation_folds": self.folds,
            **self.means(),
            "old_mAP_change_interval_points": _bounds(intervals.old_mean),
            "new_mAP_interval_points": _bounds(intervals.new_mean),
            "bootstrap": {"confidence": CONFIDENCE, "resamples": RESAMPLES, "seed": SEED},
            "input_sizes": self._sizes_json(),
            "old_outputs_identical": self.old_outputs_identical,
            "held_out": self.held_out and self.held_out.to_json(),
            "double_labels": [each._asdict() for each in self.double_labels],
            "worst_drop_points": self.worst_drop,
            "selection_score": self.selection_score,
            "per_class": per_class,
            "history": list(self.history),
        }

    def _sizes_json(self) -> dict[str, Any] | None:
        if self.input_sizes is None:
            return None
        before, after = (asdict(side) | {"text": side.size_text} for side in self.input_sizes)
        return {"before": before, "after": after, "differ": self.sizes_differ}

    def _paragraphs(self) -> list[object]:
        return [
            self.verdict,
            self.learning,
            fill(self.leak_note, 100),
            self._accuracy(),
            fill(self.size_note, 100),
            self.double_label_note,
            *self._agreement(),
            self.held_out,
        ]

    def _accuracy(self) -> Table:
        headers = ["Class", "Status", "Boxes", "AP before", "AP after", "Change", INTERVAL_TITLE, "Threshold"]
        intervals = self.intervals
        folded = {each.class_id: each.name for each in self.changes if each.status == "old" and each.after.ap is None}
        shown = [change for change in self.changes if change.class_id not in folded]
        lines = [change.cells(intervals.per_class.get(change.class_id)) for change in shown]
        means = self.means()
        before, after = means["old_mAP_before"], means["old_mAP_after"]
        if before is not None and after is not None:
            difference, spread = signed(100 * (after - before)), interval_text(intervals.old_mean)
            lines.append(["Mean of old", "", "", points(before), points(after), difference, spread, ""])
        if (learnt := means["new_mAP"]) is not None:
            spread = interval_text(intervals.new_mean, is_change=False)
            lines.append(["Mean of new", "", "", "", points(learnt), "", spread, ""])
        hint = "These are the new classes and the largest losses. The report has every class."
        note = without_boxes(list(folded.values()))
        return Table(headers, lines, note=note).shortened(hint, self._ranks(shown), totals=len(lines) - len(shown))

    def _ranks(self, changes: Sequence[ClassChange]) -> list[int]:
        """Which of them a shortened table shows. New classes cannot take more than half of it from the losses."""
        shown_new = self.new[: SHORT_ROWS // 2]
        worst_first = sorted(self.old, key=lambda change: -(change.drop or 0))
        order = [*shown_new, *worst_first, *self.new[len(shown_new) :]]
        places = {change.class_id: place for place, change in enumerate(order)}
        return [places[change.class_id] for change in changes]

    def _agreement(self) -> list[object]:
        agreeing = [
            (change.name, change.agreement)
            for change in self.old
            if change.agreement and change.class_id not in self.identical_ids
        ]
        lines = [(name, found.confident, found.survived, f"{found.share:.1%}") for name, found in agreeing]
        table = Table(["Old class without boxes", "Confident before", "Still found", "Agreement"], lines).shortened(
            "These agree least. The report has every class.", [found.share for _, found in agreeing]
        )
        return [table, fill(AGREEMENT_NOTE, 100)] if lines else []


def _bounds(interval: Interval | None) -> list[float] | None:
    return list(interval) if interval else None


def compare_detections(
    images: ImageSet,
    classes: Sequence[str],
    before: Sequence[Detections],
    after: Sequence[Detections],
    old_ids: Sequence[int],
    history: Sequence[dict[str, Any]] = (),
    removed_ids: Sequence[int] = (),
    earlier: Comparison | None = None,
    continued_ids: Sequence[int] = (),
) -> Comparison:
    """Compare two models' detections, both labelled with indices into `classes`.

    `old_ids` are the classes that the first model knew, and `removed_ids` those of them that the second lacks.
    `history` holds {"epoch": number, "ap": {name: AP from 0 to 1, or None}} for the report to draw.
    `earlier` is a comparison with the same first model. If it is of all these images, they are not scored again.
    `continued_ids` are new classes that the first model had begun to learn.
    """
    if earlier and len(earlier.images) == len(images):
        then = {change.class_id: change.before for change in earlier.changes}
    else:
        then = score(images, before, classes).listed() if len(old_ids) else {}
    now = score(images, after, classes).listed()
    new_ids = sorted(now.keys() - set(old_ids))
    unmeasured = [class_id for class_id in now if class_id in old_ids and now[class_id].ap is None]
    agreements = agreement(images, before, after, unmeasured, new_ids)
    changes = [
        ClassChange(
            class_id,
            "new",
            then[class_id] if class_id in continued_ids else ClassScore(entry.name, entry.boxes),
            entry,
            None,
        )
        if class_id in new_ids
        else ClassChange(
            class_id, "removed" if class_id in removed_ids else "old", then[class_id], entry, agreements.get(class_id)
        )
        for class_id, entry in now.items()
    ]
    return Comparison(changes, list(classes), images, before, after, history)
