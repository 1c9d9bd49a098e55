"""Both models on replay images that were not trained on: evidence from the old domain, which needs no labels."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from textwrap import fill
from typing import Any

from dino_extend.core.detections import Detections
from dino_extend.core.display import Displayed, Table
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.agreement import CONFIDENT, SURVIVING, Agreement, agreement
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, match, overlaps

FALLBACK_THRESHOLD = 0.5  # that of `inference`


@dataclass(frozen=True)
class OldClass:
    name: str
    agreement: Agreement | None  # None if the starting model detects none
    added: int  # confident detections that the starting model does not make


@dataclass(frozen=True)
class NewClass:
    name: str
    threshold: float
    threshold_is_suggested: bool  # else it is the fallback
    false_positives: int
    images_with_false_positives: int


@dataclass(frozen=True)
class HeldOut(Displayed):
    images: int
    old: dict[int, OldClass]  # by class id
    new: dict[int, NewClass]

    @property
    def title(self) -> str:
        return f"Held-out replay images: {self.images}"

    @property
    def note(self) -> str:
        sentences = [
            "These were not trained on. Agreement is with the starting model, not with ground truth: it is the share "
            f"of its detections at {CONFIDENT} or more that the new model still makes, at {SURVIVING} or more. "
            "Added are the confident detections that only the new model makes."
        ]
        if self.new:
            sentences.append("A new class's detection counts as false unless it is on a box labelled with that class.")
        if not all(entry.threshold_is_suggested for entry in self.new.values()):
            sentences.append(f"Where validation suggests no threshold, the fallback is {FALLBACK_THRESHOLD}.")
        return " ".join(sentences)

    def tables(self) -> list[Table]:
        """The old classes that either model detects, and then the new classes, each worst first."""
        seen = [entry for entry in self.old.values() if entry.agreement or entry.added]
        old = [
            (entry.name, found.confident, found.survived, f"{found.share:.1%}", entry.added)
            if (found := entry.agreement)
            else (entry.name, 0, 0, "", entry.added)
            for entry in sorted(seen, key=lambda entry: entry.agreement.share if entry.agreement else 1)
        ]
        new = [
            (
                entry.name,
                f"{entry.threshold:.3f}" + ("" if entry.threshold_is_suggested else " (fallback)"),
                entry.false_positives,
                f"{entry.images_with_false_positives} of {self.images}",
            )
            for entry in sorted(self.new.values(), key=lambda entry: -entry.false_positives)
        ]
        tables = [
            Table(["Old class", "Confident before", "Still found", "Agreement", "Added"], old),
            Table(["New class", "Threshold", "False positives", "In images"], new),
        ]
        return [table for table in tables if table.rows]

    def to_json(self) -> dict[str, Any]:
        old = [
            {"row": class_id, **asdict(entry), "agreement": entry.agreement and entry.agreement.to_json()}
            for class_id, entry in self.old.items()
        ]
        new = [{"row": class_id, **asdict(entry)} for class_id, entry in self.new.items()]
        return {"images": self.images, "old_classes": old, "new_classes": new}

    def _paragraphs(self) -> list[object]:
        tables = (table.shortened("The report has every class.") for table in self.tables())
        return [fill(f"{self.title}. {self.note}", 100), *tables]


def check_held_out(
    images: ImageSet,
    classes: Sequence[str],
    before: Sequence[Detections],
    after: Sequence[Detections],
    old_ids: Sequence[int],
    thresholds: Mapping[int, float | None],
) -> HeldOut:
    """`thresholds` has each new class's suggested threshold, if there is one, by class id."""
    kept = agreement(images, before, after, old_ids, list(thresholds))
    added = {
        class_id: found.confident - found.survived
        for class_id, found in agreement(images, after, before, old_ids, new_ids=[]).items()
    }
    old = {class_id: OldClass(classes[class_id], kept.get(class_id), added.get(class_id, 0)) for class_id in old_ids}
    new, detected = {}, [set(found.labels.tolist()) for found in after]
    for class_id, suggested in thresholds.items():
        threshold = FALLBACK_THRESHOLD if suggested is None else suggested
        counts = [
            _false_positives(images, index, class_id, found.above(threshold))
            for index, found in enumerate(after)
            if class_id in detected[index]
        ]
        new[class_id] = NewClass(
            classes[class_id], threshold, suggested is not None, sum(counts), sum(map(bool, counts))
        )
    return HeldOut(len(images), old, new)


def _false_positives(images: ImageSet, index: int, class_id: int, found: Detections) -> int:
    span, found = images.span(index), found.of_classes([class_id])
    own, crowd = images.class_ids[span] == class_id, images.crowd[span]
    inside = overlaps(found.boxes, images.boxes[span][own & crowd], crowd=True).max(axis=1, initial=0)
    excused = inside >= SAME_OBJECT_IOU
    partners = match(found, images.boxes[span][own & ~crowd])
    excused[partners[partners >= 0]] = True
    return int((~excused).sum())
