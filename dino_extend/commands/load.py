"""`load`: a detector to use from Python."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from dino_extend.checkpoint.add_on_file import AddOnsSource
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import Checkpoint, ClassesSource
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing, SizeSource
from dino_extend.core.progress import working
from dino_extend.deploy import tasks
from dino_extend.deploy.model import Model, as_model
from dino_extend.spec import ModelSpec, Spec


@working("Loading the model")
def load(
    path: str | Path | Callable[..., Any],
    *,
    add_ons: AddOnsSource = (),
    classes: ClassesSource | Mapping[int, str] | None = None,
    backbone: str | Path | None = None,
    input_size: SizeSource | None = None,
) -> Model:
    """Load a detector as an ordinary `nn.Module`, in fp32, on the CPU and in evaluation mode.

    `model.predict(image)` detects objects, and `model.predict_video(path)` does so frame by frame.
    `model(images, padding_mask=None)` takes normalised (B, 3, H, W) images and a boolean (B, H, W) mask that is
    true on padding, and returns `.pred_logits` and `.pred_boxes`. `model.classes` names the logits' columns.

    Args:
        path: A checkpoint of ours or of a supported family, a transformers detector's folder or hub id, an ONNX
            file or an engine. Or a function or a torchvision detector, as `wrap` takes them, with its `classes`.
        add_ons: Add-on files. Their classes follow the model's, in this order.
        classes: Names for a file that stores none: a labels file, a list, a comma list or a preset. By default
            they come from a `labels.txt` beside it; classes left without a name are called `class_0` and so on.
        backbone: The factory (`mine.py:name`, `package.module:name`) or Keras file that the checkpoint was trained
            with. Such a backbone is never opened unless it is named here.
        input_size: For `predict`, in place of the stored one: a short side, "SHORT,LONG" or "WIDTHxHEIGHT".
    """
    if callable(path):
        from dino_extend.plugin.functions import wrapped  # which imports Lightning

        with wrapped(path, classes) as stand_in:
            return load(stand_in, add_ons=add_ons, input_size=input_size)
    path, named = Path(path), ModelSpec(old_backbone=None if backbone is None else str(backbone))
    opened = tasks.open_any(path.expanduser(), Spec(), "inference", cast(ClassesSource | None, classes), add_ons)
    size = tasks.own_size(opened)
    if input_size is not None:
        size = (size or opened.metadata.preprocessing or Preprocessing()).with_size(input_size)
        if not _takes(opened, size):
            raise DinoExtendError(f"{path} takes only the size that it was exported at. Leave out input_size.")
    built = build_detector(opened, named) if isinstance(opened, Checkpoint) else opened
    model = as_model(built, size, opened.metadata.thresholds)
    model.preprocessing = size or opened.metadata.preprocessing or model.preprocessing  # its size may be a guess
    return model


def _takes(opened: tasks.Opened, size: Preprocessing) -> bool:
    if isinstance(opened, Checkpoint):
        own = opened.metadata.preprocessing
        return not (own and opened.layout.has_fixed_size) or own.size_text == size.size_text
    return opened.input_size in (None, size.stretch_to) and opened.built_in_preprocessing in (None, size)
