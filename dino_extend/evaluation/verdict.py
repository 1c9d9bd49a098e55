"""The verdict on the old classes. docs/evaluation.md gives the rule and its reasons."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from textwrap import fill
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dino_extend.core.classes import short_list
from dino_extend.core.display import Displayed
from dino_extend.evaluation.agreement import Agreement
from dino_extend.evaluation.bootstrap import CONFIDENCE, Interval
from dino_extend.evaluation.held_out import OldClass
from dino_extend.evaluation.metrics import points

if TYPE_CHECKING:
    from dino_extend.evaluation.class_change import ClassChange
    from dino_extend.evaluation.comparison import Comparison

# In points of AP. With about 50 boxes, a class moves by 2 or 3 from seed to seed, and a mean by less.
CLASS_TOLERANCE = 5.0
MEAN_TOLERANCE = 2.0
MAX_DOUBT = 15.0  # an interval that reaches down to such a loss verifies nothing

MIN_OBJECTS = 5  # boxes, or confident detections
MIN_TEACHER_AP = 25.0  # below this the starting model hardly works on these images, which then verify nothing
DEFAULT_THRESHOLD = 0.5  # of `predict` and DeepStream
# Fewer missing detections than these may all have been the starting model's false positives.
MIN_LOST_IN_REPLAY, MIN_LOST_ELSEWHERE = 10, 20
WIPED_OUT_SHARE = 0.1  # of a class's AP; this is a loss however few the boxes are
KEPT_AGREEMENT = 0.9
LOST_AGREEMENT = 0.7
MAX_ADDED_SHARE = 0.5  # a model that fires everywhere would reproduce every detection
SHOWN_REASONS = 6

IDENTICAL = "identical to the starting model's, as the weights and the preprocessing are the same"
SEEN = "training saw every validation image"
HOW_TO_RESIZE = "The input size changed, which alone can cause this: try the old size first."

Basis = Literal["identical outputs", "AP", "scores", "held-out agreement", "validation agreement", "removed", "none"]


class Advice(NamedTuple):
    """What to supply or change, in the terms of how the model was trained."""

    to_verify: str
    to_narrow: str
    to_keep: str


SPEC_ADVICE = Advice(
    to_verify=(
        "To verify them, add labelled images of {names} to dataset.val_data_sources, or train with more images that "
        "show them, labelled or not, as train.retention.replay_sources."
    ),
    to_narrow="To settle this, add more labelled images of {names} to dataset.val_data_sources.",
    to_keep=(
        "To keep them, train with train.retention.mode exact, or with distill and images that show them, labelled or "
        "not, as train.retention.replay_sources."
    ),
)


class Status(StrEnum):
    """The worst comes first."""

    LOST = "lost"
    NOT_VERIFIED = "not verified"
    SMALL_LOSS = "small loss"
    KEPT = "kept"


@dataclass(frozen=True)
class ClassVerdict:
    name: str
    status: Status
    basis: Basis
    detail: str  # classes that have the same one share a line


@dataclass(frozen=True)
class Verdict(Displayed):
    status: Status
    reasons: list[str]
    advice: str  # what to supply or change; empty if the classes were kept
    per_class: dict[int, ClassVerdict]  # the old classes, by class id

    @property
    def headline(self) -> str:
        return f"Old classes: {self.status}"

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status.value,
            "reasons": self.reasons,
            "advice": self.advice or None,
            "tolerance_points": {"class": CLASS_TOLERANCE, "mean": MEAN_TOLERANCE},
            "per_class": [
                {"row": row, "name": one.name, "status": one.status.value, "basis": one.basis, "detail": one.detail}
                for row, one in self.per_class.items()
            ],
        }

    def _paragraphs(self) -> list[object]:
        return [block(self.headline, [*self.reasons, self.advice])]


def block(headline: str, texts: Sequence[str]) -> str:
    lines = (fill(text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False) for text in texts)
    return "\n".join([headline, *filter(None, lines)])


def judge(comparison: "Comparison") -> Verdict:
    """The worst of the old classes and their mean decides."""
    per_class = {change.class_id: _judge_class(change, comparison) for change in comparison.old}
    if comparison.old_outputs_identical:
        return Verdict(Status.KEPT, [f"Their outputs are {IDENTICAL}."], "", per_class)

    worst_first = sorted(comparison.old, key=lambda change: -(change.drop or 0))
    classes, mean = [per_class[change.class_id] for change in worst_first], _judge_mean(comparison)
    entries = [mean, *classes] if mean else classes
    status = next(status for status in Status if any(entry.status is status for entry in entries))
    if status is Status.KEPT:
        return Verdict(status, _why_kept(classes, mean), "", per_class)
    reasons = []
    for kind in (Status.LOST, Status.NOT_VERIFIED, Status.SMALL_LOSS):
        prefix = "" if kind is status else f"{kind.capitalize()}: "
        reasons += _lines([one for one in entries if one.status is kind], prefix)
    return Verdict(status, reasons, _advice(status, classes, comparison), per_class)


def _judge_class(change: "ClassChange", comparison: "Comparison") -> ClassVerdict:
    """Labels come first, then held-out replay images, and last the validation images that lack labels."""
    name, boxes = change.name, change.after.boxes
    if change.class_id in comparison.identical_ids:
        return ClassVerdict(name, Status.KEPT, "identical outputs", IDENTICAL)
    if change.status == "removed":
        return ClassVerdict(name, Status.LOST, "removed", "not in the new model")

    before, after, gap = change.before.ap, change.after.ap, "no validation boxes"
    if before is not None and after is not None:
        interval = comparison.intervals.per_class.get(change.class_id)
        if 100 * (before - after) > CLASS_TOLERANCE and after <= WIPED_OUT_SHARE * before:
            return ClassVerdict(name, Status.LOST, "AP", _ap_text(before, after, interval))
        if boxes < MIN_OBJECTS or interval is None:
            gap = f"fewer than {MIN_OBJECTS} validation boxes" if boxes < MIN_OBJECTS else "boxes in one image only"
        else:
            by_ap = _by_ap(name, before, after, interval, CLASS_TOLERANCE)
            if lost := by_ap if by_ap.status is Status.LOST else _by_scores(change):
                return lost
            if 100 * before >= MIN_TEACHER_AP and not comparison.measures_seen:
                return by_ap
            gap = SEEN if comparison.measures_seen else f"under {MIN_TEACHER_AP:g} AP on these images to begin with"

    if comparison.held_out:
        held_out = comparison.held_out.old[change.class_id]
        if held_out.agreement and held_out.agreement.confident >= MIN_OBJECTS:
            verdict = _by_held_out(held_out, held_out.agreement)
            if verdict.status is Status.KEPT and (drop := change.drop or 0) > MAX_DOUBT and before is not None:
                return ClassVerdict(name, Status.NOT_VERIFIED, "AP", f"{drop:.1f} AP lost, but on {gap}")
            return verdict
        gap += f", and fewer than {MIN_OBJECTS} detections in the held-out replay images"

    # These images may be of another domain, where the old model's detections are false positives that training
    # turned into targets. Agreeing with those verifies nothing.
    if change.agreement and _is_lost(change.agreement, MIN_LOST_ELSEWHERE):
        detail = f"{_agreement_text(change.agreement, 'validation')}, though with no labels some may be its mistakes"
        return ClassVerdict(name, Status.LOST, "validation agreement", detail)
    return ClassVerdict(name, Status.NOT_VERIFIED, "none", gap)


def _by_scores(change: "ClassChange") -> ClassVerdict | None:
    """AP knows only the ranking, and misses scores that have sunk under the threshold in use."""
    before, after = (
        int((each.hits[0] & (each.scores >= DEFAULT_THRESHOLD)).sum()) if each else 0
        for each in (change.before.matches, change.after.matches)
    )
    if not before or not _is_lost(Agreement(before, after), MIN_OBJECTS):
        return None
    detail = f"the scores fell, so that {after} objects are found at {DEFAULT_THRESHOLD} where {before} were"
    return ClassVerdict(change.name, Status.LOST, "scores", detail)


def _judge_mean(comparison: "Comparison") -> ClassVerdict | None:
    """Catches a small loss in every class. The mean of one class is as noisy as that class, so it is not judged."""
    means, interval = comparison.means(), comparison.intervals.old_mean
    before, after = means["old_mAP_before"], means["old_mAP_after"]
    measured = sum(change.after.boxes >= MIN_OBJECTS for change in comparison.old)
    if before is None or after is None or interval is None or measured < 2:
        return None
    return _by_ap("Mean of old", before, after, interval, MEAN_TOLERANCE)


def _by_ap(name: str, before: float, after: float, interval: Interval, tolerance: float) -> ClassVerdict:
    detail, status = _ap_text(before, after, interval), Status.NOT_VERIFIED
    if 100 * (before - after) <= tolerance:
        if interval.low >= -MAX_DOUBT:
            return ClassVerdict(name, Status.SMALL_LOSS if interval.high < 0 else Status.KEPT, "AP", detail)
        detail += ", which leaves room for a large loss"
    elif interval.high < 0:
        detail, status = f"{detail}, over the tolerance of {tolerance:g}", Status.LOST
    else:
        detail += f", which is over the tolerance of {tolerance:g} but may be noise"
    return ClassVerdict(name, status, "AP", detail)


def _by_held_out(entry: OldClass, found: Agreement) -> ClassVerdict:
    detail, status = _agreement_text(found, "held-out replay"), Status.NOT_VERIFIED
    if _is_lost(found, MIN_LOST_IN_REPLAY):
        status = Status.LOST
    elif found.share < KEPT_AGREEMENT:
        detail += f", where {KEPT_AGREEMENT:.0%} is needed"
    elif entry.added > MAX_ADDED_SHARE * found.confident:
        detail += f", but adds {entry.added} more"
    else:
        status = Status.KEPT
    return ClassVerdict(entry.name, status, "held-out agreement", detail)


def _is_lost(found: Agreement, at_least: int) -> bool:
    return found.share < LOST_AGREEMENT and found.confident - found.survived >= at_least


def _ap_text(before: float, after: float, interval: Interval | None) -> str:
    spread = f"; {CONFIDENCE:.0%} interval {interval}" if interval else ""
    return f"AP {points(before)} to {points(after)} ({100 * (after - before):+z.1f}{spread})"


def _agreement_text(found: Agreement, kind: str) -> str:
    return f"the new model makes {found.survived} of the old one's {found.confident} detections in the {kind} images"


def _lines(entries: Sequence[ClassVerdict], prefix: str = "") -> list[str]:
    by_detail: dict[str, list[str]] = {}
    for entry in entries:
        by_detail.setdefault(entry.detail, []).append(entry.name)
    groups = list(by_detail.items())
    lines = [f"{prefix}{short_list(names)}: {detail}." for detail, names in groups[:SHOWN_REASONS]]
    if rest := [name for _, names in groups[SHOWN_REASONS:] for name in names]:
        lines.append(f"{prefix}{short_list(rest)}: see report.json.")
    return lines


def _why_kept(classes: Sequence[ClassVerdict], mean: ClassVerdict | None) -> list[str]:
    """`classes` has the largest loss first."""
    reasons = _lines([mean] if mean else [])
    if measured := [entry for entry in classes if entry.basis == "AP"]:
        worst = measured[0]
        reasons.append(
            f"No class with labels lost over {CLASS_TOLERANCE:g} points. The worst is {worst.name}: {worst.detail}."
        )
    reasons += _lines([entry for entry in classes if entry.basis == "identical outputs"])
    if agreeing := [entry.name for entry in classes if entry.basis == "held-out agreement"]:
        reasons.append(
            f"{short_list(agreeing)}: the new model makes at least {KEPT_AGREEMENT:.0%} of the old one's detections "
            "in the held-out replay images. That is agreement with a model, not with ground truth."
        )
    return reasons


def _advice(status: Status, classes: Sequence[ClassVerdict], comparison: "Comparison") -> str:
    to_verify, to_narrow, to_keep = comparison.advice
    if status in (Status.LOST, Status.SMALL_LOSS):
        return f"{HOW_TO_RESIZE} {to_keep}" if comparison.sizes_differ else to_keep
    unsure = [entry for entry in classes if entry.status is Status.NOT_VERIFIED]
    # Replay images do not help where AP is measured but in doubt, since labels come first.
    advice = to_verify if any(entry.basis != "AP" for entry in unsure) else to_narrow
    return advice.format(names=short_list([entry.name for entry in unsure or classes]))
