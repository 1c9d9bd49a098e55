"""Adapts torchvision, Albumentations and custom transforms to one interface, and checks what they return."""

import copy
import random
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import clip_boxes_to_image, remove_small_boxes
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional
from torchvision.transforms.v2.functional import convert_bounding_box_format
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

from dino_extend.core.batch import Labels
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.data.augmentation import MIN_BOX_SIDE

# An image between two transforms, in RGB. A tensor is (3, H, W), of uint8 or of floats in 0..1.
AnyImage: TypeAlias = Image.Image | tv_tensors.Image

# Noise and bicubic resizing leave some values outside 0..1. Normalising, or a scale of 0..255, leaves many far outside.
FAR_OUTSIDE = 0.25
MAX_FRACTION_FAR_OUTSIDE = 0.2

BoxTarget = dict[str, Any]
FIRST_TAG = 1_000_000  # far above any class id, and exact in float32, in which Albumentations carries labels

Transform = Callable[[AnyImage, BoxTarget], Any]

_FOR_TENSORS = (v2.RandomErasing, v2.GaussianNoise, v2.LinearTransformation)
_TO_TENSORS = (v2.ToDtype, v2.ConvertImageDtype)  # these pass a Pillow image through untouched


def checked_image(image: Any) -> AnyImage:
    """What a transform returned, as an AnyImage. An error's text continues a sentence that names the transform."""
    if not isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        raise DinoExtendError(
            f"returned a {type(image).__name__} as the image. Return a Pillow image, a tensor or a NumPy array."
        )
    if 0 in (image.size if isinstance(image, Image.Image) else image.shape):
        raise DinoExtendError("returned an image with no pixels. Check the size that it crops to.")
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else image.convert("RGB")
    pixels = _checked_pixels(image)
    return to_pillow(pixels) if isinstance(image, np.ndarray) and pixels.dtype == torch.uint8 else pixels


def to_pillow(image: AnyImage) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    pixels = image if image.dtype == torch.uint8 else (image.float().clamp(0, 1) * 255).round().to(torch.uint8)
    return functional.to_pil_image(pixels)


def to_array(image: AnyImage) -> np.ndarray:
    """(H, W, 3)."""
    return np.array(image) if isinstance(image, Image.Image) else image.permute(1, 2, 0).contiguous().numpy()


def _checked_pixels(image: np.ndarray | torch.Tensor) -> tv_tensors.Image:
    is_array = isinstance(image, np.ndarray)
    pixels = torch.from_numpy(np.atleast_3d(image).copy()).movedim(-1, 0) if isinstance(image, np.ndarray) else image
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise DinoExtendError(
            f"returned an image of shape {tuple(image.shape)}. "
            + ("An array must be (height, width, 3)." if is_array else "A tensor must be (3, height, width).")
        )
    if pixels.is_floating_point():
        _check_range(pixels)
    elif pixels.dtype != torch.uint8:
        raise DinoExtendError(f"returned an image of {image.dtype}. Return uint8, or floats from 0 to 1.")
    return tv_tensors.Image(pixels.detach().expand(3, -1, -1).contiguous())


def _check_range(pixels: torch.Tensor) -> None:
    if not pixels.isfinite().all():
        raise DinoExtendError("returned an image that holds NaN or infinity.")
    if ((pixels - 0.5).abs() > 0.5 + FAR_OUTSIDE).float().mean() > MAX_FRACTION_FAR_OUTSIDE:
        raise DinoExtendError(
            f"returned an image of floats from {pixels.min():.3g} to {pixels.max():.3g}, not from 0 to 1. "
            "Do not normalise, as dino-extend does that last; give ToDtype `scale: true`."
        )


class LabelCodes:
    """Encodes each box's class id, score, `is_pseudo` and `ignored` as one integer.

    Transforms that drop, add or reorder boxes keep only `labels` in step with them, so no other column would
    survive. A ground-truth object's code is its class id. Every other box gets a unique tag.
    """

    def __init__(self, labels: Labels, classes: Sequence[str]) -> None:
        self._meanings = {class_id: (class_id, 1.0, False, False) for class_id in range(len(classes))}
        self._boxes, self._codes = labels.boxes, []
        columns = (column.tolist() for column in labels[1:])
        for number, (class_id, score, is_pseudo, ignored) in enumerate(zip(*columns, strict=True)):
            code = FIRST_TAG + number if is_pseudo or ignored else class_id
            self._meanings[code] = (class_id, score, is_pseudo, ignored)
            self._codes.append(code)
        self._names = {code: classes[class_id] for code, (class_id, *_) in self._meanings.items()}

    def target(self, size: tuple[int, int]) -> BoxTarget:
        return _target(self._boxes, torch.tensor(self._codes, dtype=torch.int64), self._names, size)

    def labels(self, target: BoxTarget) -> Labels:
        meanings = [self._meanings[code] for code in target["labels"].tolist()]
        columns = (
            torch.tensor([meaning[column] for meaning in meanings], dtype=dtype)
            for column, dtype in enumerate((torch.int64, torch.float32, torch.bool, torch.bool))
        )
        return Labels(target["boxes"].as_subclass(Tensor), *columns)


def checked_target(target: Any, names: dict[int, str], size: tuple[int, int]) -> BoxTarget:
    """What a transform returned with an image of this (height, width). Errors read as in `checked_image`."""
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
    """Without the boxes that have left the image or collapsed."""
    boxes = clip_boxes_to_image(boxes, size)
    kept = remove_small_boxes(boxes, MIN_BOX_SIDE)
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


def adapt(transform: Any) -> Transform:
    if _is_albumentations(transform):
        return _Albumentations(transform)
    if isinstance(transform, _FOR_TENSORS):
        return partial(_on_a_tensor, transform)
    if isinstance(transform, _TO_TENSORS):
        return lambda image, target: (transform(v2.functional.to_image(image)), target)
    if isinstance(transform, v2.RandomIoUCrop):  # it searches until a crop holds a box, which may be for ever
        return lambda image, target: transform(image, target) if len(target["boxes"]) else (image, target)
    return transform


def _on_a_tensor(transform: v2.Transform, image: AnyImage, target: BoxTarget) -> tuple[AnyImage, BoxTarget]:
    changed = transform(v2.functional.to_image(image))
    return to_pillow(changed) if isinstance(image, Image.Image) else changed, target


def _is_albumentations(transform: Any) -> bool:
    library = sys.modules.get("albumentations")  # if nothing has imported it, this is none of its transforms
    return library is not None and isinstance(transform, library.BasicTransform | library.BaseCompose)


class _Albumentations:
    def __init__(self, transform: Any) -> None:
        library = require("albumentations")
        require("cv2").setNumThreads(0)  # its threads do not survive a fork, and the workers already fill the cores
        # A Compose keeps its own filters, such as min_visibility, but boxes come in our format.
        own = getattr(transform, "processors", {}).get("bboxes")
        boxes = copy.copy(own.params) if own else library.BboxParams("pascal_voc")
        boxes.format, boxes.label_fields = "pascal_voc", None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got processor for bboxes")  # of a transform that changes only colours
            self.compose = library.Compose([transform], bbox_params=boxes)

    def __call__(self, image: AnyImage, target: BoxTarget) -> tuple[Any, BoxTarget]:
        # It ignores the global generators. Its set_random_seed would make all nested transforms draw alike.
        self.compose.set_random_state(
            np.random.default_rng(random.getrandbits(64)), random.Random(random.getrandbits(64))
        )
        labelled = np.column_stack([target["boxes"].numpy(), target["labels"].numpy()]).astype(np.float32)
        result = self.compose(image=to_array(image), bboxes=labelled)
        labelled = np.asarray(result["bboxes"]).reshape(-1, 5)
        return result["image"], {**target, "boxes": labelled[:, :4], "labels": labelled[:, 4]}
