"""The contact sheet, which shows at a glance whether the labels can be trusted."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest

import numpy as np
from PIL import Image

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.drawing import Kind, Mark, ShownSample, draw_sheet
from dino_extend.retention.pseudo_labels import PseudoLabels

SHEET_IMAGES = 24
SHEET_SUFFIX = ".sheet.jpg"


def contact_sheet(images: ImageSet, labels: PseudoLabels, classes: Sequence[str]) -> Image.Image:
    return draw_sheet([_sample(images, labels, index) for index in _choose(labels)], classes)


def _choose(labels: PseudoLabels) -> list[int]:
    """Images of each class in turn, and images without a label, where the misses show."""
    groups: dict[int | None, list[int]] = {}
    for index in np.random.default_rng(0).permutation(len(labels.confident)).tolist():
        for class_id in set(labels.confident[index].labels.tolist()) or [None]:
            groups.setdefault(class_id, []).append(index)
    in_turn = dict.fromkeys(index for index in chain(*zip_longest(*groups.values())) if index is not None)
    return sorted(islice(in_turn, SHEET_IMAGES))


def _sample(images: ImageSet, labels: PseudoLabels, index: int) -> ShownSample:
    span, size = images.span(index), np.tile(images.sizes[index], 2)
    given = Detections(images.boxes[span], np.ones(span.stop - span.start), images.class_ids[span])
    kinds = {
        Kind.REAL: given[~images.crowd[span]],
        Kind.CROWD: given[images.crowd[span]],
        Kind.MODEL_LABELLED: labels.confident[index],
        Kind.UNCERTAIN: labels.uncertain[index],
    }
    marks = [
        Mark(kind, (box / size).tolist(), class_id, score)
        for kind, found in kinds.items()
        for box, score, class_id in found.entries()
    ]
    return ShownSample(images.open(index), marks, images.path(index))
