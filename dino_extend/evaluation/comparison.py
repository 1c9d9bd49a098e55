"""Two models on the same images: what was learnt and what was forgotten."""

import json
import shlex
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from textwrap import fill
from typing import Any, Literal

from dino_extend.core.classes import short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import SHORT_ROWS, Displayed, Table
from dino_extend.core.files import printable
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING, Agreement, agreement
from dino_extend.evaluation.agreement import survivors as survivors
from dino_extend.evaluation.bootstrap import CONFIDENCE, RESAMPLES, SEED, Interval, Intervals, bootstrap
from dino_extend.evaluation.double_labels import DoubleLabel, find_double_labels
from dino_extend.evaluation.held_out import HeldOut
from dino_extend.evaluation.learning import Learning, judge_learning
from dino_extend.evaluation.metrics import ClassScore, mean_of_measured, points, score
from dino_extend.evaluation.thresholds import suggested_threshold
from dino_extend.evaluation.verdict import SPEC_ADVICE, Advice, Status, Verdict, judge

FORMAT_VERSION = 1
SHOWN_CLASSES = 12  # longer lists are cut short or folded away
AGREEMENT_NOTE = (
    "Agreement is not accuracy. Where an old class has no boxes, it counts how many of the old model's detections "
    f"that score {CONFIDENT} or more the new model still makes, at {SURVIVING} or more. Label some to measure AP."
)
INTERVAL_TITLE = f"{CONFIDENCE:.0%} interval"


@dataclass(frozen=True)
class ClassChange:
    class_id: int
    status: Literal["old", "new", "removed"]
    before: ClassScore  # a new class has no metrics here, unless its add-on trained on
    after: ClassScore
    agreement: Agreement | None  # only where AP cannot be measured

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

    @cached_property
    def threshold(self) -> float | None:
        """None without enough evidence."""
        suggested = self.after.matches and suggested_threshold(self.after.matches)
        return round(suggested, 4) if suggested else None

    @property
    def precision_and_recall(self) -> tuple[float, float]:
        """At its threshold, which it must have, and an IoU of 0.5."""
        matches = self.after.matches
        assert matches and self.threshold
        hits = matches.hits[0, (matches.scores >= self.threshold) & ~matches.ignored[0]]
        return hits.sum() / max(len(hits), 1), hits.sum() / self.after.boxes

    def cells(self, interval: Interval | None = None) -> list[str]:
        """Its row of the table."""
        change = "" if self.drop is None or self.after.ap is None else signed(-self.drop)
        threshold = "" if self.threshold is None else f"{self.threshold:.3f}"
        before = "" if self.status == "new" and self.before.ap is None else points(self.before.ap)
        after, spread = points(self.after.ap), interval_text(interval, is_change=self.status != "new")
        return [self.name, self.status, str(self.after.boxes), before, after, change, spread, threshold]

    def to_json(self) -> dict[str, Any]:
        return {
            "row": self.class_id,
            "name": self.name,
            "status": self.status,
            "boxes": self.after.boxes,
            "before": {"AP": self.before.ap, "AP50": self.before.ap50},
            "after": {"AP": self.after.ap, "AP50": self.after.ap50},
            "agreement": self.agreement and self.agreement.to_json(),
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
        lines = [change.cells(intervals.per_class.get(change.class_id)) for change in self.changes]
        means = self.means()
        before, after = means["old_mAP_before"], means["old_mAP_after"]
        if before is not None and after is not None:
            difference, spread = signed(100 * (after - before)), interval_text(intervals.old_mean)
            lines.append(["Mean of old", "", "", points(before), points(after), difference, spread, ""])
        if (learnt := means["new_mAP"]) is not None:
            spread = interval_text(intervals.new_mean, is_change=False)
            lines.append(["Mean of new", "", "", "", points(learnt), "", spread, ""])
        hint = "These are the new classes and the largest losses. The report has every class."
        return Table(headers, lines).shortened(hint, self._ranks(), totals=len(lines) - len(self.changes))

    def _ranks(self) -> list[tuple[bool, int]]:
        """Which of `changes` a shortened table shows. New classes cannot take more than half of it from the losses."""
        shown_new = self.new[: SHORT_ROWS // 2]
        worst_first = sorted(self.old, key=lambda change: -(change.drop or 0))
        order = [*shown_new, *worst_first, *self.new[len(shown_new) :]]
        places = {change.class_id: place for place, change in enumerate(order)}
        return [
            (change.status == "old" and change.after.ap is None, places[change.class_id]) for change in self.changes
        ]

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


def signed(change: float) -> str:
    """A change in points as tables show it."""
    return f"{change:+z.1f}"


def interval_text(interval: Interval | None, is_change: bool = True) -> str:
    """A new class's interval is of its AP, so it has no signs."""
    if interval is None:
        return ""
    return str(interval) if is_change else f"{interval.low:.1f} to {interval.high:.1f}"


def _bounds(interval: Interval | None) -> list[float] | None:
    return list(interval) if interval else None


def leak_note(leaked: Sequence[Path], measures_seen: bool) -> str:
    if measures_seen:
        return "Every one of these images is also a training image, or a copy of one, so the metrics flatter."
    names = short_list([printable(path.name) for path in leaked], 3)
    return f"Left out, as copies of training images: {counted(len(leaked), 'image')} ({names})." if leaked else ""


def leaks_json(leaked: Sequence[Path], measures_seen: bool) -> dict[str, Any]:
    return {"leaked_images": [printable(path) for path in leaked], "measured_on_training_images": measures_seen}


def size_note(before: Preprocessing, after: Preprocessing) -> str:
    if before.size_text != after.size_text:
        return (
            f"The input sizes differ. Before: {before.size_text}. After: {after.size_text}. "
            "The changes include the effect of the size."
        )
    normalisation = " The mean or std differs between the two models, and the changes include the effect of that."
    return f"Input size: {after.size_text}." + normalisation * ((before.mean, before.std) != (after.mean, after.std))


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
