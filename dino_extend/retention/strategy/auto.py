"""Mode `auto`: the choice between `distill` and `exact`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dino_extend.core.classes import short_list, short_quoted
from dino_extend.core.display import notice
from dino_extend.core.findings import Findings
from dino_extend.models.backbones.trust import swaps
from dino_extend.retention import pseudo_labels
from dino_extend.retention.strategy.base import gap_lines
from dino_extend.retention.strategy.distill import Distill
from dino_extend.retention.teacher import Teacher
from dino_extend.spec.migration import MODE_KEY
from dino_extend.spec.target import Kind, kind_of

AUTO_MAX_IMAGES = 256  # a class that is rarer than 5 objects in so many is hard to hold anyway
AUTO_CHUNK = 32
FEW_BOXES = 30  # of the new classes. With fewer, exact learnt more and forgot less; the crossover is not measured


class Auto(Distill):
    """Stands for `distill` or `exact` until the teacher has looked at the images."""

    def check_data(self, label_gaps: Mapping[str, str], findings: Findings) -> None:
        if self._why_no_branch():
            super().check_data(label_gaps, findings)
        elif label_gaps:
            message = (
                f"{short_quoted(label_gaps)} would be forgotten by plain fine-tuning. With train.retention.mode auto, "
                "training uses distill if the images show every old class, and otherwise exact."
            )
            findings.note("forgetting", message, gap_lines(label_gaps))

    def decide(self, teacher: Teacher) -> dict[str, Any]:
        if not self.old_ids:
            return {MODE_KEY: "distill"}
        reason = self._why_no_branch()
        if not reason and (absent := self._absent_classes(teacher)):
            notice(
                f"Retention mode auto chose exact, as the images show fewer than {pseudo_labels.MIN_OBJECTS} clear "
                f"objects of {short_list([self.classes[index] for index in absent])}, which distill could lose. "
                f"The old outputs stay identical, but {self.framework} cannot load the result. For a file that "
                f"{self.framework} loads, add images that show those classes, labelled or not, as "
                "train.retention.replay_sources."
            )
            return {MODE_KEY: "exact"}
        boxes = self.images.box_counts()[self.new_ids].sum()
        if not reason and boxes < FEW_BOXES and not self.is_replay.any():
            notice(
                f"Retention mode auto chose exact, as the new classes have only {boxes} boxes, and it learns more from "
                f"so few. For a file that {self.framework} loads, set {MODE_KEY} to distill."
            )
            return {MODE_KEY: "exact"}
        reason = reason or "the images show every old class"
        own_backbone = self.checkpoint and self.checkpoint.metadata.backbone
        is_foreign = kind_of(self.spec.model.backbone) is not Kind.BUILT_IN or own_backbone
        loads = "" if is_foreign else f", which {self.framework} loads"
        notice(f"Retention mode auto chose distill, as {reason}. The result is an ordinary detector{loads}.")
        return {MODE_KEY: "distill"}

    def _why_no_branch(self) -> str | None:
        if self.checkpoint is None or not self.images.box_counts()[self.new_ids].any():
            return "there is no new class to train a branch for"
        if self.spec.model.max_queries or swaps(self.checkpoint.metadata.backbone, self.spec.model):
            return "model.max_queries or model.swap_backbone changes the old outputs"
        return None

    def _absent_classes(self, teacher: Teacher) -> list[int]:
        """The teacher stops as soon as it has seen enough of every class. Replay images come first."""
        counts = self.images.box_counts()

        def absent() -> list[int]:
            return [class_id for class_id in self.old_ids if counts[class_id] < pseudo_labels.MIN_OBJECTS]

        order = np.random.default_rng(0).permutation(self._partly_labelled()).astype(int)
        order = order[np.argsort(~self.is_replay[order], kind="stable")][:AUTO_MAX_IMAGES].tolist()
        for start in range(0, len(order), AUTO_CHUNK):
            if not absent():
                break
            counts += self._label(teacher, order[start : start + AUTO_CHUNK]).clear_counts
        return absent()
