"""The `target` that a transform is given: `boxes`, `labels` and `class_names`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image, remove_small_boxes
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from dino_extend.data.augmentation import SMALLEST_SIDE
from dino_extend.data.batch import Labels
from dino_extend.errors import DinoExtendError

BoxTarget = dict[str, Any]
FIRST_TAG = 1_000_000  # far above any row, and exact in float32, in which Albumentations carries labels


class LabelCodes:
    """One number a box, from which its class, its score and whether it is ignored can all be had back.

    Transforms that drop, add or reorder boxes keep only `labels` in step with them, so no other column would
    survive. A real object's number is its class's row. Every other box gets a tag of its own.
    """

    def __init__(self, labels: Labels, classes: Mapping[int, str]) -> None:
        """`classes` is by the model's row, in the order in which `labels.rows` counts them."""
        rows, names = list(classes), list(classes.values())
        self._meanings = {row: (index, 1.0, False) for index, row in enumerate(rows)}
        self._boxes, self._codes = labels.boxes, []
        columns = (labels.rows.tolist(), labels.scores.tolist(), labels.ignored.tolist())
        for number, (index, score, ignored) in enumerate(zip(*columns, strict=True)):
            code = rows[index] if score == 1 and not ignored else FIRST_TAG + number
            self._meanings[code] = (index, score, ignored)
            self._codes.append(code)
        self._names = {code: names[index] for code, (index, *_) in self._meanings.items()}

    def target(self, size: tuple[int, int]) -> BoxTarget:
        return _target(self._boxes, torch.tensor(self._codes, dtype=torch.int64), self._names, size)

    def labels(self, target: BoxTarget) -> Labels:
        meanings = [self._meanings[code] for code in target["labels"].tolist()]
        rows, scores, ignored = (
            torch.tensor([meaning[column] for meaning in meanings], dtype=dtype)
            for column, dtype in enumerate((torch.int64, torch.float32, torch.bool))
        )
        return Labels(target["boxes"].as_subclass(Tensor), rows, scores, ignored)


def checked_target(target: Any, names: dict[int, str], size: tuple[int, int]) -> BoxTarget:
    """What a transform returned with a picture of this (height, width). Errors read as in `checked_picture`."""
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        found = f"the keys {list(target)}" if isinstance(target, Mapping) else f"a {type(target).__name__}"
        raise DinoExtendError(f"returned {found} as the target. Return a dictionary with `boxes` and `labels`.")
    boxes, labels = clip_boxes_to_image(_checked_boxes(target["boxes"]), size), _as_tensor(target["labels"], "labels")
    if labels.shape != (len(boxes),):
        raise DinoExtendError(
            f"returned {len(boxes)} boxes, but labels of shape {tuple(labels.shape)}. "
            "Drop or add entries of `boxes` and `labels` together."
        )
    if unknown := set(labels.tolist()) - names.keys():
        raise DinoExtendError(
            f"returned the label {min(unknown)}, which is no class that this run trains. "
            "Use the keys of target['class_names']."
        )
    if (reversed_boxes := boxes[(boxes[:, 2:] < boxes[:, :2]).any(1)]).numel():
        raise DinoExtendError(
            f"returned the box {[round(side, 1) for side in reversed_boxes[0].tolist()]}, which ends before it "
            "starts. Boxes are left, top, right, bottom in pixels; a flip must swap two of these."
        )
    return {**target, **_target(boxes, labels.long(), names, size)}


def _target(boxes: Tensor, labels: Tensor, names: dict[int, str], size: tuple[int, int]) -> BoxTarget:
    """Without the boxes that have left the picture or collapsed."""
    boxes = clip_boxes_to_image(boxes, size)
    kept = remove_small_boxes(boxes, SMALLEST_SIDE)
    wrapped = BoundingBoxes(boxes[kept], format=BoundingBoxFormat.XYXY, canvas_size=size)
    return {"boxes": wrapped, "labels": labels[kept], "class_names": names}


def _checked_boxes(given: Any) -> Tensor:
    boxes = _as_tensor(given, "boxes").float()
    if not boxes.numel():
        return boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise DinoExtendError(f"returned boxes of shape {tuple(boxes.shape)}. They must be (number of boxes, 4).")
    if not boxes.isfinite().all():
        raise DinoExtendError("returned a box that holds NaN or infinity.")
    if isinstance(given, BoundingBoxes):
        return convert_bounding_box_format(boxes, given.format, BoundingBoxFormat.XYXY)
    return boxes


def _as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value).detach().as_subclass(Tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DinoExtendError(f"returned `{name}` that cannot be read as a tensor of numbers: {error}.") from error
