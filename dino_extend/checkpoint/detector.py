"""From a checkpoint of any family to its detector, and back."""

from dino_extend.checkpoint.dino import build_detector, checkpoint_of, load_tensors
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.models import Detector
from dino_extend.spec import ModelSpec

__all__ = ["build_detector", "checkpoint_of", "load_tensors", "teacher_detector"]


def teacher_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Detector:
    """The detector as it was before its untrained classes were added."""
    untrained = checkpoint.metadata.untrained_rows
    return build_detector(drop_rows(checkpoint, untrained) if untrained else checkpoint, model_spec)
