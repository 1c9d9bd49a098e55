"""What a review found, and its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.files import printable
from dino_extend.core.findings import counted
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.mistakes import Box, Mistakes
from dino_extend.reviewing.pool import PoolImage
from dino_extend.reviewing.suspects import Suspect

FORMAT, FORMAT_VERSION = "dino-extend review", 1
LIKELY = 0.45  # the suspicion from which a suspect is counted and shown at first


@dataclass(frozen=True)
class ToLabel:
    image: PoolImage
    size: tuple[int, int]
    doubt: float
    proposals: Detections

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        video = {"video": printable(self.image.video), "frame": self.image.frame} if self.image.video else {}
        proposals = [Box.detected(self.proposals, at).to_json(classes) for at in range(len(self.proposals))]
        return {"image": printable(self.image.path), **video, "doubt": round(self.doubt, 2), "proposals": proposals}


@dataclass(frozen=True)
class Contents:
    model: str
    classes: Sequence[str]
    images: ImageSet  # the labelled ones
    digests: Sequence[str]
    mistakes: Mistakes
    why_probe: str  # why the mistakes are those of cross-validated probes; empty if they are the model's
    suspects: Sequence[Suspect]
    to_label: Sequence[ToLabel]
    pool_size: int
    proposer: str  # of the pool's boxes
    thresholds: np.ndarray  # by class id, of those

    @property
    def is_own(self) -> bool:
        return not self.why_probe

    @property
    def likely_suspects(self) -> int:
        return sum(round(one.suspicion, 4) >= LIKELY for one in self.suspects)

    @property
    def measured_on(self) -> str:
        images = counted(len(self.mistakes.images), "image")
        return (
            f"on {images} that the model did not train on"
            if self.is_own
            else f"for a probe, cross-validated on {images}"
        )

    def to_json(self, exported: Sequence[str]) -> dict[str, Any]:
        """`exported` has the path of each image of `to_label` in the export."""
        mistakes, to_label = self.mistakes, [one.to_json(self.classes) for one in self.to_label]
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "classes": list(self.classes),
            "labelled_images": len(self.images),
            "pool_images": self.pool_size,
            "measured": {
                "detector": "model" if self.is_own else "probe",
                "images": len(mistakes.images),
                "mAP": mistakes.scores.mAP,
                "mAP50": mistakes.scores.mAP50,
            },
            "mistake_kinds": mistakes.kinds_json(),
            "mistakes": [one.to_json(mistakes.images, self.classes) for one in mistakes],
            "suspect_labels": [one.to_json(self.images, self.classes) for one in self.suspects],
            "to_label": [
                entry | {"exported": path} | ({"image": path} if "video" in entry else {})  # the cache may be cleared
                for entry, path in zip(to_label, exported, strict=True)
            ],
        }
