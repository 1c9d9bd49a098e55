"""Makes the transforms of torchvision and Albumentations callable as `(image, target) -> (image, target)`."""

import copy
import random
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms import v2

from dino_extend.data.transforms.pictures import Picture, to_array, to_pillow
from dino_extend.data.transforms.target import BoxTarget
from dino_extend.extras import require

Transform = Callable[[Picture, BoxTarget], Any]

_FOR_TENSORS = (v2.RandomErasing, v2.GaussianNoise, v2.LinearTransformation)
_TO_TENSORS = (v2.ToDtype, v2.ConvertImageDtype)  # these pass a Pillow image through untouched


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


def _on_a_tensor(transform: v2.Transform, image: Picture, target: BoxTarget) -> tuple[Picture, BoxTarget]:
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

    def __call__(self, image: Picture, target: BoxTarget) -> tuple[Any, BoxTarget]:
        # It ignores the global generators. Its set_random_seed would make all nested transforms draw alike.
        self.compose.set_random_state(
            np.random.default_rng(random.getrandbits(64)), random.Random(random.getrandbits(64))
        )
        labelled = np.column_stack([target["boxes"].numpy(), target["labels"].numpy()]).astype(np.float32)
        result = self.compose(image=to_array(image), bboxes=labelled)
        labelled = np.asarray(result["bboxes"]).reshape(-1, 5)
        return result["image"], {**target, "boxes": labelled[:, :4], "labels": labelled[:, 4]}
