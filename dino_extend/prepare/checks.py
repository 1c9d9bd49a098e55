"""Checks of the data against the model, across sources and through the user's transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from dino_extend.checkpoint.architecture import read_architecture
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import is_background, short_quoted
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.data.images import open_image
from dino_extend.data.transforms import KEY, UserTransforms
from dino_extend.models.backbones.opening import swapped_architecture
from dino_extend.models.backbones.trust import swaps
from dino_extend.prepare.alignment import Aligned
from dino_extend.prepare.negatives import holds_negatives
from dino_extend.prepare.start import Start
from dino_extend.retention.strategy import Retention
from dino_extend.spec.target import Target

MIN_BOX_SIDE = 4  # pixels, as the root of the area: half of a cell of the finest feature map
TINY_SHARE = 0.1
TRIALS = 8  # enough to meet most transforms that apply only by chance


def check_swap(checkpoint: Checkpoint, retention: Retention, preprocessing: Preprocessing) -> None:
    """Raise if training could not put the spec's backbone in place of the checkpoint's."""
    spec = retention.spec
    if spec.dataset.train_data_sources and swaps(checkpoint.metadata.backbone, spec.model):
        trained = read_architecture(checkpoint, spec.model)
        if spec.model.backbone:
            retention.check_backbone_swap(trained.backbone_name)
        swapped_architecture(trained, spec, preprocessing)


def check_box_counts(aligned: Aligned, num_queries: int, findings: Findings) -> None:
    annotations = aligned.source.annotations
    counts = np.bincount(aligned.boxes.images[~aligned.boxes.crowd])
    if len(crowded := np.flatnonzero(counts > num_queries)):
        findings.warn(
            "more_boxes_than_queries",
            f"{annotations.origin}: {counted(len(crowded), 'image')} with more boxes than the model's {num_queries} "
            "queries, so it cannot detect them all. Cut such images into tiles.",
            (f"{annotations.images[index].file_name}: {counts[index]} boxes" for index in crowded),
        )


def check_background_images(aligned: Aligned, classes: Sequence[str], findings: Findings) -> None:
    """An export lists an image that nobody reached just as it lists one that holds no object."""
    images, source = aligned.images, aligned.source
    if not source.is_trained_on or holds_negatives(source):  # which has a note of its own
        return
    is_labelled = (images.coverage[:, [not is_background(name) for name in classes]] == Coverage.COMPLETE).any(1)
    if len(empty := np.flatnonzero(is_labelled & (np.diff(images.starts) == 0) & (source.files.signatures != 0))):
        way_out = "use a view without them" if source.spec.fiftyone else "name them in the source's exclude_list file"
        findings.add(
            "warning" if len(empty) > len(images) / 2 else "note",
            "background_images",
            f"{source.annotations.origin}: {counted(len(empty), 'image')} of {len(images):,} with no boxes, which will "
            f"be learnt as background. If they were never labelled, label them, or {way_out}.",
            (source.annotations.images[index].file_name for index in empty),
        )


def check_box_sizes(aligned: Aligned, classes: Sequence[str], size: Preprocessing, findings: Findings) -> None:
    """It is a warning if a class has many boxes that are too small at the input size, and otherwise a note."""
    images, annotations = aligned.images, aligned.source.annotations
    shapes, shape_of = np.unique(images.sizes, axis=0, return_inverse=True)
    scales = np.array(
        [math.prod(size.input_size(*one)) / math.prod(one) if all(one) else np.nan for one in shapes.tolist()]
    )
    owners = images.owners()
    sides = np.sqrt((images.boxes[:, 2:] - images.boxes[:, :2]).prod(1) * scales[shape_of.ravel()[owners]])
    if not len(tiny := np.flatnonzero((sides < MIN_BOX_SIDE) & ~images.crowd)):
        return
    is_common = (np.bincount(images.class_ids[tiny], minlength=len(classes)) > TINY_SHARE * images.box_counts()).any()
    message = (
        f"{annotations.origin}: {counted(len(tiny), 'box')} of {images.box_counts().sum():,} too small to learn or "
        f"detect, at under {MIN_BOX_SIDE} pixels across at the input size ({size.size_text})."
    )
    advice = (
        " Cut the images into tiles for training and predict with --tile-size, or train at a larger size: raise "
        "test_random_resize, random_resize_max_size and scales in dataset.augmentation."
    )
    cases = (
        f"{annotations.images[owners[box]].file_name}: {classes[images.class_ids[box]]}, {sides[box]:.1f} pixels"
        for box in tiny
    )
    findings.add("warning" if is_common else "note", "tiny_boxes", message + advice, cases)


def try_transforms(entries: Sequence[Target], images: ImageSet, classes: Sequence[str], findings: Findings) -> None:
    transforms = UserTransforms(entries, classes)
    with findings.catching("transforms"):
        if not transforms.steps or not len(images):
            return
        supervision = Supervision.plain(images)
        for seed, index in enumerate(_extreme_images(images)):
            if not _repeats(transforms, supervision, index, seed):
                findings.warn(
                    "transforms_not_repeatable",
                    f"{KEY} gave two results for one image and seed, so the run cannot be repeated, and workers "
                    "may draw the same numbers. Draw from random, numpy.random or torch, or seed your own generator "
                    "in each call with random.getrandbits(32).",
                )


def _extreme_images(images: ImageSet) -> list[int]:
    """The narrowest, the shortest, those with the fewest and the most boxes, and then others."""
    counts = np.diff(images.starts)
    extremes = [*images.sizes.argmin(0), counts.argmin(), counts.argmax()]
    return [int(index) for index in (*extremes, *np.linspace(0, len(images) - 1, TRIALS - len(extremes)))]


def _repeats(transforms: UserTransforms, supervision: Supervision, index: int, seed: int) -> bool:
    path = supervision.images.path(index)
    try:
        image = open_image(path)
    except DinoExtendError:
        return True  # training skips such an image, and says so
    first, second = (transforms(image.copy(), supervision.labels(index), [seed], path) for _ in range(2))
    return first[0] == second[0] and all(map(torch.equal, first[1], second[1]))


@dataclass(frozen=True)
class ClassSummary:
    """One class of the model, and what the training images hold for it."""

    class_id: int
    name: str
    status: str  # old, new or background
    boxes: int
    complete_images: int
    incomplete_images: int
    unlabelled_images: int
    at_risk: bool  # plain fine-tuning would teach some of its objects as background

    def gaps(self) -> str:
        parts = {"unlabelled": self.unlabelled_images, "incompletely labelled": self.incomplete_images}
        total = self.complete_images + self.incomplete_images + self.unlabelled_images
        return (
            " and ".join(f"{state} in {count:,}" for state, count in parts.items() if count) + f" of {total:,} images"
        )


def summarise_classes(start: Start, images: ImageSet) -> list[ClassSummary]:
    boxes, new_ids = images.box_counts().tolist(), set(start.new_ids)
    levels = (Coverage.COMPLETE, Coverage.INCOMPLETE, Coverage.UNLABELLED)
    counts = np.stack([(images.coverage == level).sum(0) for level in levels], axis=1).tolist()
    summaries = []
    for class_id, (name, (complete, incomplete, unlabelled)) in enumerate(zip(start.classes, counts, strict=True)):
        status = "background" if is_background(name) else "new" if class_id in new_ids else "old"
        at_risk = status == "old" and complete < len(images)
        summaries.append(
            ClassSummary(class_id, name, status, boxes[class_id], complete, incomplete, unlabelled, at_risk)
        )
    return summaries


def check_new_classes(classes: Sequence[ClassSummary], findings: Findings) -> None:
    if untaught := [summary.name for summary in classes if summary.status == "new" and not summary.boxes]:
        message = f"The training data has no boxes of {short_quoted(untaught)}, so the model cannot learn that."
        findings.warn("new_class_without_boxes", f"{message} Check the spelling in the data and in the checkpoint.")
