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
# Evidence runs from 0 to 1, and is mostly small. A suspicion is its cube root, which spreads it over a slider.
MIN_SUSPICION, MIN_SCORE = 0.4, 0.04
MIN_MISSING_SCORE = 0.45  # from which a detection without a label is listed, however low it ranks
# Every false positive looks like a missing label, and a label with no detection near it is most often a hard object.
WEIGHTS = {"misplaced": 1.0, "misnamed": 0.7, "missing": 0.35, "spurious": 0.1}
AGREEING_IOU = 0.4  # under COCO's 0.5, as a probe's own boxes are rough
MIN_SIDE = 1  # pixels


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
    listed = (one for one in found if one.suspicion >= MIN_SUSPICION or one.kind == "missing")
    return sorted(listed, key=lambda one: -one.suspicion)


def _suspects(images: ImageSet, index: int, found: Detections) -> Iterator[Suspect]:
    """A detection that no label agrees with is evidence against a label that it outscores, or else of a missing one.

    Against a label there are two signs, its own low score and that detection. So even a faint one counts, by the
    root of its score. For a missing label there is one sign, which every false positive gives too: it is squared.
    A detection inside a label, or around it, is usually a part or a group, and so counts less. So does one that is
    fainter than the image's labelled objects, since whoever labelled them drew the line somewhere.
    """
    objects = np.arange(images.starts[index], images.starts[index + 1])[~images.crowd[images.span(index)]]
    found = found[(found.boxes[:, 2:] - found.boxes[:, :2]).min(1) >= MIN_SIDE]
    overlap = overlaps(found.boxes, images.boxes[objects])  # (detections, objects)
    inside, around = (
        overlaps(found.boxes, images.boxes[objects], crowd=True),
        overlaps(images.boxes[objects], found.boxes, crowd=True).T,
    )
    same_class = found.labels[:, None] == images.class_ids[objects]
    nested = np.maximum(inside, around) * same_class
    agrees = same_class & (overlap >= AGREEING_IOU)
    support = (found.scores[:, None] * agrees).max(0, initial=0)
    is_rival = (overlap >= np.where(same_class, NEAR_IOU, SAME_OBJECT_IOU)) & (found.scores[:, None] > support)
    is_rival &= (images.coverage[index, found.labels] != Coverage.UNLABELLED)[:, None]
    could_be_missing = ~is_open(images, index, found) & (overlap.max(1, initial=0) < SAME_OBJECT_IOU)
    is_asked, proposed = np.zeros(len(objects), bool), list[int]()

    def suspect(kind: Kind, label: Box | None, proposal: Box | None, evidence: float) -> Suspect:
        return Suspect(kind, index, label, proposal, float(np.cbrt(WEIGHTS[kind] * evidence)))

    for rank in np.flatnonzero(~agrees.any(1) & (found.scores >= MIN_SCORE)).tolist():
        proposal, score = Box.detected(found, rank), float(found.scores[rank])
        doubts = (1 - support) * is_rival[rank] * ~is_asked
        if best_overlap(found.boxes[[rank]], found.boxes[proposed])[0] >= SAME_OBJECT_IOU:
            continue  # accepting both would give one object two boxes
        if doubts.any():
            is_asked[best := doubts.argmax()] = True
            label, evidence = Box.labelled(images, objects[best]), doubts[best] * score**0.5
            if same_class[rank, best]:
                yield suspect("misplaced", label, proposal, evidence * (1 - 0.8 * nested[rank, best] ** 2))
            else:  # the person's box stays
                yield suspect("misnamed", label, proposal._replace(corners=label.corners), evidence)
            proposed.append(rank)
        elif could_be_missing[rank] and score >= MIN_MISSING_SCORE:
            outscored = ((support[same_class[rank]] < score).sum() + 0.5) / (same_class[rank].sum() + 1)
            evidence = score**2 * (1 - nested[rank].max(initial=0) / 2) * (1 + 2 * outscored) / 3
            yield suspect("missing", None, proposal, evidence)
            proposed.append(rank)
    for at in np.flatnonzero(~is_asked).tolist():
        yield suspect("spurious", Box.labelled(images, objects[at]), None, 1 - support[at])
