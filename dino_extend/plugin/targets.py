"""Training targets for the user's own loss: the teacher's pseudo-labels, and the mask of its ignore regions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as F
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat, wrap

from dino_extend.core.boxes import box_ioa, iou
from dino_extend.core.classes import require_class
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.pairs import Entries, read_thresholds
from dino_extend.data.image_set import Coverage
from dino_extend.data.user_dataset import (
    DatasetImages,
    LabelNames,
    UserDataset,
    image_size,
    label_names,
    look_like_fractions,
)
from dino_extend.models.supervision import IGNORED_OVERLAP
from dino_extend.plugin.detect import Detect, Predictor, class_ids, old_class_ids
from dino_extend.retention.pseudo_labels import as_labelled, describe, make_pseudo_labels, with_pseudo_labels
from dino_extend.retention.teacher import SECOND_VIEW_SCALE

Target = dict[str, Any]

PER_OBJECT_KEYS = ("boxes", "labels", "area", "iscrowd", "masks", "keypoints")  # the teacher has no masks or keypoints
HOW_TO_SHOW = "so pseudo-labels have nothing to keep them with. Add images that show them, labelled or not."


class PseudoLabelDataset(Dataset):
    """Adds the teacher's boxes of the old classes to a Dataset, so that training does not teach them as background.

    The teacher runs here, once, and is not kept. So it may be the model that is about to be trained.

    Args:
        dataset: Gives `(image, {"boxes", "labels"})`, the same each time.
        teacher: From a list of (3, H, W) images to a dict of "boxes", "scores" and "labels" for each.
        classes: The name of each label, old and new: a list from label 0, or a mapping.
        new_classes: Those that the teacher does not know.
        transforms: Augments `(image, target)`, as torchvision's v2 transforms do.
        labelled_classes: Old classes of which every object has a box, so that the teacher adds none.
        thresholds: For all old classes or by name, the score that a pseudo-label needs, in place of the derived one.
        confirm_labels: Whether a pseudo-label must recur in the mirrored image.
        batch_size: How many images the teacher gets at once.
    """

    def __init__(
        self,
        dataset: Dataset,
        teacher: Detect,
        classes: LabelNames,
        new_classes: str | Sequence[str | int],
        *,
        transforms: Callable[[Any, Target], tuple[Any, Target]] | None = None,
        labelled_classes: str | Sequence[str | int] = (),
        thresholds: float | Mapping[str, float] | Entries | None = None,
        confirm_labels: bool = True,
        batch_size: int = 8,
    ) -> None:
        names, predictor = label_names(classes), Predictor(teacher, batch_size, is_teacher=True)
        old_ids, complete_ids = old_class_ids(names, new_classes), class_ids(names, labelled_classes)
        scores = read_thresholds(thresholds)
        by_name = {names[class_id]: scores for class_id in old_ids} if isinstance(scores, float) else scores or {}
        fixed = {require_class(names, name): value for name, value in by_name.items()}
        if not all(0 < value <= 1 for value in fixed.values()):
            raise DinoExtendError(f"thresholds is {thresholds}. Give scores above 0 and at most 1.")
        self.items, self.transforms = UserDataset(dataset, names), transforms

        images = DatasetImages.read(self.items)
        # A class with boxes in some images may lack them in others, such as replay images.
        images.coverage[:, sorted({*old_ids} - {*complete_ids})] = Coverage.INCOMPLETE
        images.coverage[:, complete_ids] = Coverage.COMPLETE
        found, again = predictor.run(self.items, "Labelling old classes"), None
        if confirm_labels:
            mirrored = predictor.run(self.items, "Confirming the old classes", _second_view)
            again = list(map(_from_second_view, mirrored, images.sizes.tolist()))
        labels = make_pseudo_labels(images, found, old_ids, fixed, again)
        describe(images, labels, names, HOW_TO_SHOW)
        self.supervision = with_pseudo_labels(as_labelled(images), labels)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Any, Target]:
        index = range(len(self))[index]
        item, labels = self.items[index], self.supervision.labels(index)
        image, given = item.image, item.target.get("boxes")
        boxes = BoundingBoxes(labels.boxes, format="XYXY", canvas_size=_height_and_width(image))
        boxes = F.convert_bounding_box_format(boxes, new_format=getattr(given, "format", boxes.format))
        target = {key: value for key, value in item.target.items() if key not in PER_OBJECT_KEYS}
        # Transforms that drop boxes filter only "labels" with them, so that carries each box's index.
        target |= {"boxes": boxes, "labels": torch.arange(len(boxes))}
        if self.transforms:
            image, target = self.transforms(image, target)
        moved, kept = target["boxes"], target["labels"]
        if len(moved) != len(kept):
            raise DinoExtendError(f'transforms left {len(moved)} "boxes" and {len(kept)} "labels". Filter both alike.')

        labels, plain = labels.where(kept), moved.as_subclass(Tensor)
        corners = F.convert_bounding_box_format(plain, getattr(moved, "format", boxes.format), BoundingBoxFormat.XYXY)
        if look_like_fractions(corners):
            raise DinoExtendError(
                f"transforms gave boxes that look like fractions of the image, such as {plain[0].tolist()}. "
                "Keep them in pixels there, and normalise them afterwards, in collate_fn or training_step."
            )
        objects, regions = ~labels.ignored, labels.ignored
        keeps_type = isinstance(moved, BoundingBoxes) and (isinstance(given, BoundingBoxes) or self.transforms)
        target |= {
            "boxes": wrap(plain[objects], like=moved) if keeps_type else plain[objects],
            "labels": labels.class_ids[objects],
            "area": (corners[objects, 2:] - corners[objects, :2]).prod(1),
            "iscrowd": torch.zeros_like(labels.class_ids[objects]),
            "model_labelled": labels.is_pseudo[objects],
            # In 0..1, since a model that resizes its input knows nothing of these.
            "ignore_boxes": corners[regions] / torch.tensor(_height_and_width(image)[::-1] * 2),
            "ignore_labels": labels.class_ids[regions],
            "ignore_iscrowd": ~labels.is_pseudo[regions],
        }
        return image, target


@torch.no_grad()
def loss_mask(
    boxes: Tensor | Sequence[Tensor],
    targets: Sequence[Mapping[str, Tensor]],
    image_sizes: Sequence[Sequence[int]],
    num_classes: int,
    *,
    box_format: str = "xyxy",
) -> Tensor:
    """(B, N, num_classes) bool: false where a box lies on an ignore region of that class, and so is not background.

    A box that also lies on an object of the class stays true, so that the loss keeps its positives.

    Args:
        boxes: (B, N, 4) anchors or predictions, in the units and format of the targets' "boxes".
        targets: One for each image, from `PseudoLabelDataset`.
        image_sizes: Each image's height and width in those units, without padding: (1, 1) if they are fractions.
        num_classes: The number of columns, which are indexed by label.
        box_format: "xyxy", "xywh" or "cxcywh".
    """
    if not len(boxes) == len(targets) == len(image_sizes):
        raise DinoExtendError(
            f"loss_mask got boxes for {len(boxes)} images, {len(targets)} targets and {len(image_sizes)} image_sizes. "
            "Give one of each for every image of the batch."
        )
    if len(boxes) and max(image_sizes[0]) > 1 and look_like_fractions(boxes[0]):
        raise DinoExtendError(
            f"loss_mask got boxes that look like fractions, but the image size {list(image_sizes[0])}. "
            "Give the boxes in pixels, or (1, 1) as each image's size."
        )
    masks = []
    for candidates, target, (height, width) in zip(boxes, targets, image_sizes, strict=True):
        if "ignore_boxes" not in target:
            raise DinoExtendError('A target has no "ignore_boxes". Keep every key that PseudoLabelDataset gives.')
        corners = target["ignore_boxes"].float()
        regions = box_convert(corners * corners.new_tensor([width, height] * 2), "xyxy", "cxcywh")  # (R, 4)
        own, objects = (box_convert(each.float(), box_format, "cxcywh") for each in (candidates, target["boxes"]))
        # A crowd holds many objects, so anything inside it counts. An uncertain detection stands for one.
        overlap = torch.where(target["ignore_iscrowd"], box_ioa(own[:, None], regions), iou(own[:, None], regions))
        doubt = _best_by_class(overlap, target["ignore_labels"], num_classes)
        fit = _best_by_class(iou(own[:, None], objects), target["labels"], num_classes)
        masks.append((doubt <= IGNORED_OVERLAP) | (fit >= IGNORED_OVERLAP))
    return torch.stack(masks)


def _best_by_class(overlaps: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """(N, num_classes), from the overlaps (N, K) with boxes that have these labels (K,)."""
    best = overlaps.new_zeros(len(overlaps), num_classes)
    return best.scatter_reduce(1, labels.expand_as(overlaps), overlaps, "amax")


def _height_and_width(image: object) -> tuple[int, int]:
    if (size := image_size(image)) is None:
        raise DinoExtendError(f"transforms gave a {type(image).__name__} for the image. Return (image, target).")
    return size[::-1]


def _shrunk(size: Sequence[int]) -> list[int]:
    return [max(1, round(side * SECOND_VIEW_SCALE)) for side in size]


def _second_view(image: Tensor) -> Tensor:
    """Mirrored and smaller, but padded to its own size: many models would resize it back, or take no other."""
    view, (height, width) = torch.zeros_like(image), _shrunk(image.shape[1:])
    view[:, :height, :width] = F.resize(image.flip(2), [height, width])
    return view


def _from_second_view(found: Detections, size: Sequence[int]) -> Detections:
    """`size` is the image's width and height."""
    left, top, right, bottom = (found.boxes * np.tile(np.divide(size, _shrunk(size)), 2)).T
    return replace(found, boxes=np.stack([size[0] - right, top, size[0] - left, bottom], 1).astype(np.float32))
