"""Mode `auto`, which is `exact` whenever there is an add-on to train, unless the spec asks to train the network."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import display_names, short_list
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.metrics import match
from dino_extend.models.backbones.trust import swaps
from dino_extend.retention.pseudo_labels import MIN_OBJECTS
from dino_extend.retention.strategy import Distill
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec
from dino_extend.spec.migration import MODE_KEY
from dino_extend.spec.values import is_set

MAX_IMAGES = 256  # a class that is rarer than 5 objects in so many is hard to hold anyway
CHUNK = 32
MIN_RECALL = 0.5  # of the labelled boxes


class Choice(NamedTuple):
    mode: str
    reason: str = ""  # empty if the spec names the mode
    needs_evidence: bool = False  # it stands only if the teacher detects every old class


def first_choice(spec: Spec, checkpoint: Checkpoint | None, images: ImageSet) -> Choice:
    """As far as it can be made without running the teacher."""
    if spec.train.retention.mode != "auto":
        return Choice(spec.train.retention.mode)
    if checkpoint is None:
        return Choice("distill", "there is no starting detector")
    metadata, obstacle = checkpoint.metadata, ""
    if spec.model.max_queries or swaps(metadata.backbone, spec.model):
        obstacle = "model.max_queries or model.backbone changes the network"
    elif spec.train.fresh_classes:
        obstacle = "train.fresh_classes asks to fine-tune the network"
    elif not images.box_counts()[[*metadata.untrained_rows, *metadata.continuable_ids]].any():
        obstacle = "the data has no boxes of a class that an add-on could learn"
    if obstacle and metadata.add_ons:
        names = short_list([display_names(metadata.classes)[class_id] for class_id in metadata.add_on_ids])
        raise DinoExtendError(
            f"Only the network itself could be trained, as {obstacle}. That would discard the add-on for {names} in "
            f"{checkpoint.path}. To do so, set {MODE_KEY} to distill, which learns its classes again from the images."
        )
    if obstacle:
        return Choice("distill", obstacle)
    asks_for_add_on = metadata.add_ons or is_set(spec, "train.retention.add_on")
    if is_set(spec, "model.train_backbone") and spec.model.train_backbone and not asks_for_add_on:
        return Choice("distill", "model.train_backbone asks to train the network", needs_evidence=True)
    return Choice("exact", "it loses nothing")


def confirmed(choice: Choice, retention: Distill, teacher: Teacher) -> Choice:
    if undetected := [retention.classes[class_id] for class_id in _undetected_classes(retention, teacher)]:
        reason = f"the starting model hardly detects {short_list(undetected)} in these images, so distill could lose"
        return Choice("exact", f"{reason} {'that class' if len(undetected) == 1 else 'them'}")
    return Choice("distill", f"{choice.reason}, and the starting model detects every old class in these images")


def _undetected_classes(retention: Distill, teacher: Teacher) -> list[int]:
    """Labelled boxes count only if the teacher finds them. It stops once it has seen enough, replay images first."""
    images, old_ids = retention.images, retention.old_ids
    blind = replace(images.with_classes(retention.new_ids), coverage=np.full_like(images.coverage, Coverage.UNLABELLED))
    order = np.random.default_rng(0).permutation(len(images))
    order = order[np.argsort(~retention.is_replay[order], kind="stable")][:MAX_IMAGES].tolist()
    clear, labelled, found = np.zeros((3, len(retention.classes)), np.int64)
    undetected = old_ids
    for start in range(0, len(order), CHUNK):
        chunk = order[start : start + CHUNK]
        labels = replace(retention, images=blind).label(teacher, chunk)
        clear += labels.clear_counts
        for index in chunk:
            boxes, class_ids = (column[images.span(index)] for column in (images.boxes, images.class_ids))
            is_object = ~images.crowd[images.span(index)]
            np.add.at(labelled, class_ids, is_object)
            np.add.at(found, class_ids, is_object & (match(labels.confident[index], boxes, class_ids) >= 0))
        undetected = [
            each for each in old_ids if clear[each] < MIN_OBJECTS or found[each] < MIN_RECALL * labelled[each]
        ]
        if not undetected:
            break
    return undetected
