"""`load`: a checkpoint as a PyTorch module."""

from collections.abc import Sequence
from pathlib import Path

from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.model import Detector
from dino_extend.spec import ModelSpec


def load(
    path: str | Path, *, classes: str | Path | Sequence[str] | None = None, backbone: str | Path | None = None
) -> Detector:
    """Load a DINO checkpoint as an ordinary `nn.Module`, in fp32, on the CPU and in evaluation mode.

    `model(images, padding_mask=None)` takes normalised (B, 3, H, W) images and a boolean (B, H, W) mask that is
    true on padding, and returns `.pred_logits` and `.pred_boxes`. `model.classes` names the logits' columns.

    Args:
        path: One of our checkpoints, or TAO's or IDEA's. The architecture is read from its tensors.
        classes: Names for a file that stores none: a labels file, a list, a comma list or a preset. By default
            they come from a `labels.txt` beside it; rows left without a name are called `class_0` and so on.
        backbone: The factory (`mine.py:name`, `package.module:name`) or Keras file that the checkpoint was trained
            with. Such a backbone is never opened unless it is named here.
    """
    named = ModelSpec(old_backbone=None if backbone is None else str(backbone))
    return build_detector(open_checkpoint(Path(path), classes), named)
