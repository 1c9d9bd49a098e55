"""Which classes training would forget, and what protects them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.classes import is_background
from dino_extend.data.findings import Findings
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.experiment.advice import quoted
from dino_extend.experiment.start import Start


@dataclass(frozen=True)
class ClassSummary:
    """One row of the model, and what the training pictures hold for it."""

    row: int
    name: str
    status: str  # old, new or background
    boxes: int
    complete_pictures: int
    incomplete_pictures: int
    unlabelled_pictures: int
    at_risk: bool  # plain fine-tuning would teach some of its objects as background

    def gaps(self) -> str:
        parts = {"unlabelled": self.unlabelled_pictures, "incompletely labelled": self.incomplete_pictures}
        total = self.complete_pictures + self.incomplete_pictures + self.unlabelled_pictures
        return (
            " and ".join(f"{state} in {count:,}" for state, count in parts.items() if count) + f" of {total:,} pictures"
        )


def summarise_classes(start: Start, images: ImageSet) -> list[ClassSummary]:
    boxes, new_rows = images.box_counts().tolist(), set(start.new_rows)
    levels = (Coverage.COMPLETE, Coverage.INCOMPLETE, Coverage.UNLABELLED)
    pictures = np.stack([(images.coverage == level).sum(0) for level in levels], axis=1).tolist()
    summaries = []
    for row, (name, (complete, incomplete, unlabelled)) in enumerate(zip(start.classes, pictures, strict=True)):
        status = "background" if is_background(name) else "new" if row in new_rows else "old"
        at_risk = status == "old" and complete < len(images)
        summaries.append(ClassSummary(row, name, status, boxes[row], complete, incomplete, unlabelled, at_risk))
    return summaries


def check_retention(start: Start, classes: Sequence[ClassSummary], mode: str, findings: Findings) -> None:
    if untaught := [summary.name for summary in classes if summary.status == "new" and not summary.boxes]:
        message = f"The training data has no boxes of {quoted(untaught)}, so the model cannot learn that."
        findings.warn("new_class_without_boxes", f"{message} Check the spelling in the data and in the checkpoint.")
    if mode == "exact":
        _check_exact(start, findings)
        return
    at_risk = [summary for summary in classes if summary.at_risk]
    if not at_risk:
        return
    names, gaps = quoted(summary.name for summary in at_risk), [f"{one.name}: {one.gaps()}" for one in at_risk]
    if mode == "off":
        message = (
            f"{names} will be forgotten: with train.retention.mode off, objects with no box are taught as background. "
            "Set it to distill or exact to keep them."
        )
        findings.warn("forgetting", message, gaps)
    else:
        message = (
            f"{names} would be forgotten by plain fine-tuning. With train.retention.mode distill, "
            "the old model's detections stand in for the missing labels."
        )
        findings.note("forgetting", message, gaps)


def _check_exact(start: Start, findings: Findings) -> None:
    if start.checkpoint is None:
        problem = "there is no starting detector. Set train.pretrained_model_path"
    elif not start.new_rows:
        problem = f"{start.checkpoint.path} has none. Add one with `dino-extend remap --add-class`"
    else:
        message = "With train.retention.mode exact, the old classes cannot change, so they need no labels."
        findings.note("forgetting", message)
        return
    message = f"train.retention.mode exact trains only newly added classes, and {problem}, or use distill."
    findings.error("nothing_to_train", message)
