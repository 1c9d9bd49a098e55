"""The one step at which categories become rows: by name, source by source."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dino_extend.classes import is_background, nearest
from dino_extend.data.annotations import Boxes
from dino_extend.data.findings import Findings
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.experiment.advice import quoted
from dino_extend.experiment.coverage import coverage_of, row_array
from dino_extend.experiment.vocabulary import Vocabulary


@dataclass(frozen=True)
class Aligned:
    source: Source
    rows: list[int | None]  # of each category; None if it is ignored or the model lacks it
    boxes: Boxes  # the source's own form of the boxes in `images`, in the same order
    images: ImageSet


def align(source: Source, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings) -> Aligned:
    annotations = source.annotations
    rows = vocabulary.rows((category.name for category in annotations.categories), classes)
    box_rows = row_array(rows)[annotations.boxes.categories]
    boxes = annotations.boxes.select(box_rows >= 0)

    def declared(key: str) -> list[int]:
        return _declared_rows(source, key, classes, vocabulary, findings)

    labelled = None if source.spec.labelled_classes is None else declared("labelled_classes")
    images = ImageSet(
        encoded_paths=np.array([os.fsencode(path) for path in source.files.paths], dtype=bytes),
        sizes=source.files.sizes,
        coverage=coverage_of(source, rows, classes, labelled, declared("incomplete_classes")),
        starts=np.searchsorted(boxes.pictures, np.arange(len(annotations.pictures) + 1)),
        boxes=boxes.corners.astype(np.float32),
        rows=box_rows[box_rows >= 0],
        crowd=boxes.crowd,
    )
    if unseen := [classes[row] for row in np.flatnonzero(images.box_counts()).tolist() if is_background(classes[row])]:
        message = f"{annotations.origin} has boxes of {quoted(unseen)}, which stands for no object."
        findings.warn("background_boxes", f"{message} Rename that category, or add it to dataset.ignore_classes.")
    return Aligned(source, rows, boxes, images)


def note_lacking(source: Source, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings) -> None:
    """Outside training, a class that the model lacks does no harm."""
    if lacking := vocabulary.lacking([source], classes):
        message = (
            f"{source.annotations.origin} has boxes of {quoted(lacking)}, which the model lacks. They are left out."
        )
        findings.note("unknown_class", message)


def _declared_rows(
    source: Source, key: str, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings
) -> list[int]:
    names = getattr(source.spec, key)
    rows = vocabulary.rows(names, classes)
    listed = [category.name for category in source.annotations.categories]
    for name, row, category in zip(names, rows, Vocabulary({}, ()).rows(names, listed), strict=True):
        if row is None and category is None and classes and not vocabulary.is_ignored(name):
            hint = f' Did you mean "{close}"?' if (close := nearest(name, [*classes, *listed])) else ""
            message = f'{key} of {source.annotations.origin} has "{name}", which neither the model nor the file has.'
            findings.add("error" if source.is_trained_on else "note", "unknown_declared_class", message + hint)
    return [row for row in rows if row is not None]
