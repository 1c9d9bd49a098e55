"""Classes that are a kind of another. Each of their boxes gets a copy with the parent's class.

Training, pseudo-labelling and evaluation then see an ordinary labelled object of the parent there.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dino_extend.core.classes import find_class, is_background, nearest, quoted
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Boxes
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.evaluation.metrics import overlaps
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.start import Start
from dino_extend.spec import Spec

KEY = "model.class_parents"
SAME_OBJECT_IOU = 0.7


def with_parent_boxes(images: ImageSet, source: Source, classes: Sequence[str], vocabulary: Vocabulary) -> ImageSet:
    """`images` are those of `source`. Their coverage stays: boxes of one kind say nothing of the parent's others."""
    annotations = source.annotations
    for category, name in enumerate(category.name for category in annotations.categories):
        for parent_id in vocabulary.class_ids(vocabulary.ancestors(name), classes):
            if parent_id is not None and not vocabulary.is_ignored(name):
                boxes = annotations.boxes.select(annotations.boxes.categories == category)
                images = _with_copies(images, boxes, parent_id, source.is_trained_on)
    return images


def _with_copies(images: ImageSet, boxes: Boxes, class_id: int, replaces: bool) -> ImageSet:
    """An object that has a box of the class already keeps one: its own or, for the loss to pair them, the copy."""
    kept, copied = np.ones(len(images.boxes), bool), np.ones(len(boxes), bool)
    for image in np.unique(boxes.images).tolist():
        ours = slice(*np.searchsorted(boxes.images, [image, image + 1]))
        span = images.span(image)
        same = overlaps(boxes.corners[ours], images.boxes[span]) >= SAME_OBJECT_IOU
        same &= (images.class_ids[span] == class_id) & (boxes.crowd[ours, None] == images.crowd[span])
        if replaces:
            kept[span] = ~same.any(0)
        else:
            copied[ours] = ~same.any(1)
    boxes = boxes.select(copied)
    owners = np.concatenate([images.owners()[kept], boxes.images])
    order = owners.argsort(kind="stable")
    return replace(
        images,
        starts=np.searchsorted(owners[order], np.arange(len(images) + 1)),
        boxes=np.concatenate([images.boxes[kept], boxes.corners.astype(np.float32)])[order],
        class_ids=np.concatenate([images.class_ids[kept], np.full(len(boxes), class_id)])[order],
        crowd=np.concatenate([images.crowd[kept], boxes.crowd])[order],
    )


def check_parents(spec: Spec, start: Start, vocabulary: Vocabulary, findings: Findings) -> None:
    """For training. Elsewhere, the model may be one from before the class was added."""
    for name, parent in spec.model.class_parents.items():
        class_id, parent_id = (find_class(start.classes, vocabulary.meaning(each)) for each in (name, parent))
        if class_id is None or parent_id is None:
            unknown = name if class_id is None else parent
            hint = f' Did you mean "{close}"?' if (close := nearest(unknown, start.classes)) else ""
            findings.error("unknown_declared_class", f'{KEY} has "{unknown}", which the model lacks.{hint}')
        elif find_class(vocabulary.ancestors(name), start.classes[class_id]) is not None:
            findings.error("class_parents", f'{KEY} makes "{name}" a kind of itself. Remove an entry.')
        elif parent_id in start.new_ids or is_background(parent):
            message = f'{KEY} makes "{name}" a kind of "{parent}", which the starting model has not learnt.'
            findings.error("class_parents", f"{message} Name one of its trained classes, or train that class first.")
        elif class_id in start.new_ids and _replays_as_negatives(spec):
            findings.warn(
                "replay_negatives",
                f"Replay images without labels are taken to hold no {quoted([name])}, though their objects of "
                f"{quoted([parent])} may be of that kind. If they are, set train.retention.replay_negatives to false.",
            )


def _replays_as_negatives(spec: Spec) -> bool:
    retention = spec.train.retention
    return bool(retention.replay_sources) and retention.replay_negatives and retention.mode != "off"
