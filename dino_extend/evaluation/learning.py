"""The verdict on the new classes: whether each was learnt, and how often it fires where nothing says that it should."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from itertools import compress
from typing import TYPE_CHECKING, Any

from dino_extend.core.classes import short_list
from dino_extend.core.display import Displayed
from dino_extend.core.findings import counted
from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.verdict import CLASS_TOLERANCE, DEFAULT_THRESHOLD, MIN_OBJECTS, SEEN, SHOWN_REASONS, block

if TYPE_CHECKING:
    from dino_extend.evaluation.class_change import ClassChange
    from dino_extend.evaluation.comparison import Comparison

MIN_AP, MIN_AP50 = 0.05, 0.1


class Outcome(StrEnum):
    """The worst comes first."""

    NOT_LEARNT = "not learnt"
    WORSE = "worse than before"
    NOT_VERIFIED = "not verified"
    LEARNT = "learnt"


_ADVICE = {
    Outcome.NOT_LEARNT: "Check the labels with `dino-extend preview`, then add images or raise train.num_epochs.",
    Outcome.WORSE: "Train with the earlier images as well, or keep the earlier add-on.",
    Outcome.NOT_VERIFIED: "To verify that, add other labelled images to dataset.val_data_sources.",
    Outcome.LEARNT: "",
}


@dataclass(frozen=True)
class NewClassVerdict:
    name: str
    status: Outcome
    detail: str
    unlabelled_images: int  # those that are not labelled for it, where AP cannot see a false positive
    detections_there: int  # at its threshold

    def lines(self) -> list[str]:
        own = [] if self.status is Outcome.LEARNT else [f"{self.name}: {self.status}, {self.detail}."]
        if self.detections_there:
            found, images = counted(self.detections_there, "detection"), counted(self.unlabelled_images, "image")
            own.append(f"{self.name} has {found} in the {images} not labelled for it. Some may be false positives.")
        return own


@dataclass(frozen=True)
class Learning(Displayed):
    per_class: dict[int, NewClassVerdict]  # by class id

    @property
    def status(self) -> Outcome:
        return next(status for status in Outcome if any(one.status is status for one in self.per_class.values()))

    @property
    def failed(self) -> bool:
        return self.status in (Outcome.NOT_LEARNT, Outcome.WORSE)

    @property
    def headline(self) -> str:
        return f"New classes: {self.status}"

    @property
    def reasons(self) -> list[str]:
        worst_first = sorted(self.per_class.values(), key=lambda one: list(Outcome).index(one.status))
        noted = [one for one in worst_first if one.lines()]
        rest = [f"{short_list([one.name for one in noted[SHOWN_REASONS:]])}: see report.json."]
        return [line for one in noted[:SHOWN_REASONS] for line in one.lines()] + rest * (len(noted) > SHOWN_REASONS)

    @property
    def advice(self) -> str:
        return _ADVICE[self.status]

    def to_json(self) -> dict[str, Any]:
        per_class = [{"row": class_id, **asdict(one)} for class_id, one in self.per_class.items()]
        return {"status": self.status.value, "reasons": self.reasons, "per_class": per_class}

    def _paragraphs(self) -> list[object]:
        return [block(self.headline, [*self.reasons, self.advice])]


def judge_learning(comparison: "Comparison") -> Learning:
    verdicts = {}
    for change in comparison.new:
        class_id, threshold = change.class_id, min(change.threshold or 1, DEFAULT_THRESHOLD)
        is_unlabelled = comparison.images.coverage[:, class_id] == Coverage.UNLABELLED
        there = sum(
            len(one.of_classes([class_id]).above(threshold)) for one in compress(comparison.after, is_unlabelled)
        )
        outcome = _outcome(change, comparison.measures_seen)
        verdicts[class_id] = NewClassVerdict(change.name, *outcome, int(is_unlabelled.sum()), there)
    return Learning(verdicts)


def _outcome(change: "ClassChange", is_seen: bool) -> tuple[Outcome, str]:
    after = change.after
    if after.ap is None or after.ap50 is None:
        return Outcome.NOT_VERIFIED, "as it has no validation boxes"
    detail = f"with {points(after.ap)} AP on {counted(after.boxes, 'box')}"
    if after.boxes < MIN_OBJECTS:
        return Outcome.NOT_VERIFIED, f"{detail}, which are too few"
    if after.ap < MIN_AP or after.ap50 < MIN_AP50:
        return Outcome.NOT_LEARNT, detail
    if (change.drop or 0) > CLASS_TOLERANCE:
        return Outcome.WORSE, f"{detail}, where it had {points(change.before.ap)}"
    return (Outcome.NOT_VERIFIED, f"as {SEEN}") if is_seen else (Outcome.LEARNT, detail)
