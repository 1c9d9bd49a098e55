"""Labels that disagree with the detections of a model that did not train on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.files import printable
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.matching import overlaps
from dino_extend.evaluation.metrics import SAME_OBJECT_IOU, best_overlap
from dino_extend.evaluation.mistakes import NEAR_IOU, Box, is_open

Kind = Literal["missing", "misplaced", "misnamed", "spurious"]
MIN_SUSPICION = 0.2
AGREEING_IOU = 0.4  # under COCO's 0.5, as a probe's own boxes are rough
MIN_SIDE = 1  # pixels
SPURIOUS = 0.3  # a label with no detection near it is most often a hard object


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
    """A detection that no label agrees with is evidence against a label that it outscores, or else of a missing one.

    Against a label there are two signs, its own low score and that detection. So even a faint one counts, by the
    root of its score. For a missing label there is one sign, which every false positive gives too: it is squared.
    """
    objects = np.arange(images.starts[index], images.starts[index + 1])[~images.crowd[images.span(index)]]
    found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).min(1) >= MIN_SIDE]
    overlap = overlaps(found.boxes, images.boxes[objects])  # (detections, objects)
    same_class = found.labels[:, None] == images.class_ids[objects]
    agrees = same_class & (overlap >= AGREEING_IOU)
    support = (found.scores[:, None] * agrees).max(0, initial=0)
    is_rival = (overlap >= np.where(same_class, NEAR_IOU, SAME_OBJECT_IOU)) & (found.scores[:, None] > support)
    is_rival &= (images.coverage[index, found.labels] != Coverage.UNLABELLED)[:, None]
    could_be_missing = ~is_open(images, index, found) & (overlap.max(1, initial=0) < SAME_OBJECT_IOU)
    is_asked, proposed = np.zeros(len(objects), bool), list[int]()
    for rank in np.flatnonzero(~agrees.any(1) & (found.scores >= MIN_SUSPICION**2)).tolist():
        proposal, score = Box.detected(found, rank), float(found.scores[rank])
        doubts = (1 - support) * is_rival[rank] * ~is_asked
        if best_overlap(found.boxes[[rank]], found.boxes[proposed])[0] >= SAME_OBJECT_IOU:
            continue  # accepting both would give one object two boxes
        if doubts.any():
            is_asked[best := doubts.argmax()] = True
            label, suspicion = Box.labelled(images, objects[best]), float(doubts[best]) * score**0.5
            if same_class[rank, best]:
                yield Suspect("misplaced", index, label, proposal, suspicion)
            else:  # the person's box stays
                yield Suspect("misnamed", index, label, proposal._replace(corners=label.corners), suspicion)
            proposed.append(rank)
        elif could_be_missing[rank] and score**2 >= MIN_SUSPICION:
            yield Suspect("missing", index, None, proposal, score**2)
            proposed.append(rank)
    for at in np.flatnonzero(~is_asked).tolist():
        yield Suspect("spurious", index, Box.labelled(images, objects[at]), None, SPURIOUS * float(1 - support[at]))
