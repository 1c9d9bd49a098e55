"""A function from images to detections, as a model that every command takes."""

import atexit
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from dino_extend.checkpoint.layouts.opaque import FUNCTIONS, PythonFunction, stand_in_tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint, save_checkpoint
from dino_extend.core.classes import file_stem
from dino_extend.core.detections import Detections
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.user_dataset import TO_PIXELS, LabelNames, label_names, look_like_fractions
from dino_extend.models.opaque.function import Function
from dino_extend.plugin.detect import Detect, Predictor

# The function gets each image as it is. The sides are those at which a fast add-on's images are augmented.
PLAIN_PIXELS = Preprocessing(mean=(0.0,) * 3, std=(1.0,) * 3, short_side=480, max_side=800, keeps_size=True)


def wrap(function: Detect, classes: LabelNames) -> Path:
    """Stand in for a function, or a torchvision detector, wherever a command takes a model's path.

    Args:
        function: Takes a list of (3, H, W) RGB tensors in 0..1, and returns a dict for each: "boxes" as corners in its
            pixels, "scores" and "labels".
        classes: The name of each label: a list from label 0, or a mapping.

    Returns:
        A path that works in this process, and is removed when it ends.
    """
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(wrapped(function, classes))


@contextmanager
def wrapped(function: Detect, classes: LabelNames | None) -> Iterator[Path]:
    """As `wrap`, for a while."""
    name = getattr(function, "__name__", type(function).__name__)
    names, key = _names(function, name, classes), secrets.token_hex()
    weights = function.state_dict().values() if isinstance(function, nn.Module) else ()
    detect = _Checked(Predictor(function, 1, is_teacher=False), names)
    FUNCTIONS[key] = Function(name, detect, sum(each.nbytes for each in weights if isinstance(each, Tensor)))
    path = Path(tempfile.mkdtemp(prefix="dino-extend-")) / f"{file_stem([name])}.pth"
    try:
        metadata = Metadata(tuple(names), preprocessing=PLAIN_PIXELS, origin=name)
        layout = PythonFunction(key, len(names))
        save_checkpoint(Checkpoint(None, layout, stand_in_tensors(len(names)), "", metadata, {}), path)
        yield path
    finally:
        del FUNCTIONS[key]
        shutil.rmtree(path.parent, ignore_errors=True)


def _names(function: Detect, name: str, classes: LabelNames | None) -> list[str]:
    if not classes:
        raise DinoExtendError(f'{name} has no class names. Give them from label 0, as in classes=["person", "car"].')
    if classes == "coco" and not type(function).__module__.startswith("torchvision."):
        raise DinoExtendError(
            f'classes="coco" does not say whether {name} counts 80 classes from 0, or 91 with gaps. Give the list.'
        )
    return label_names(classes)


@dataclass
class _Checked:
    predictor: Predictor
    classes: Sequence[str]
    gives_pixels: bool = False  # once that is known, a stray box in a corner is no error

    def __call__(self, images: list[Tensor]) -> list[Detections]:
        found = self.predictor.detect(images, self.classes)
        boxes = np.concatenate([each.boxes for each in found])
        if not self.gives_pixels and look_like_fractions(boxes):
            raise DinoExtendError(
                f"The detector's boxes look like fractions of the image, such as {boxes[0].tolist()}. {TO_PIXELS}"
            )
        self.gives_pixels |= bool(len(boxes))
        return found
