"""Labels that disagree with the detections of a model that did not train on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dino_extend.core.detections import Detections
from dino_extend.core.files import printable
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.mistakes import Box

Kind = Literal["missing", "misplaced", "misnamed", "spurious"]
MIN_SUSPICION = 0.2


@dataclass(frozen=True)
class Suspect:
    kind: Kind
    image: int
    label: Box | None  # None if it is missing
    proposal: Box | None  # what would take its place; None if it is spurious
    suspicion: float  # from 0 to 1

    def to_json(self, images: ImageSet, classes: Sequence[str]) -> dict[str, Any]:
        label, proposal = (box and box.to_json(classes) for box in (self.label, self.proposal))
        image, suspicion = printable(images.path(self.image)), round(self.suspicion, 4)
        return {"kind": self.kind, "image": image, "suspicion": suspicion, "label": label, "proposal": proposal}


def find_suspects(images: ImageSet, detections: Sequence[Detections]) -> list[Suspect]:
    """The likeliest errors first. The detections' best threshold must be about 0.5."""
    found = (suspect for index, each in enumerate(detections) for suspect in _suspects(images, index, each))
    return sorted((one for one in found if one.suspicion >= MIN_SUSPICION), key=lambda one: -one.suspicion)


def _suspects(images: ImageSet, index: int, found: Detections) -> Iterator[Suspect]:
    yield from ()
