"""From a checkpoint of any family to its detector, and back."""

from collections.abc import Mapping

from torch import Tensor

from dino_extend.checkpoint import architecture, dino, transformers
from dino_extend.checkpoint.contradictions import dino_contradictions
from dino_extend.checkpoint.layouts.transformers import Transformers
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.models import Detector
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.models.transformers.detector import TransformersDetector
from dino_extend.models.transformers.families import TransformersArchitecture
from dino_extend.spec import ModelSpec


def is_transformers(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and isinstance(checkpoint.layout, Transformers)


def architecture_of(
    checkpoint: Checkpoint, model_spec: ModelSpec | None = None
) -> Architecture | TransformersArchitecture:
    """Raises if the checkpoint does not run here."""
    return (transformers if is_transformers(checkpoint) else architecture).read_architecture(checkpoint, model_spec)


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    """Messages for the spec's keys that the checkpoint overrides."""
    return (transformers.contradictions if is_transformers(checkpoint) else dino_contradictions)(checkpoint, model_spec)


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Detector:
    """In fp32, on the CPU and in evaluation mode."""
    return (transformers if is_transformers(checkpoint) else dino).build_detector(checkpoint, model_spec)


def teacher_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Detector:
    """The detector as it was before its untrained classes were added."""
    untrained = checkpoint.metadata.untrained_rows
    return build_detector(drop_rows(checkpoint, untrained) if untrained else checkpoint, model_spec)


def load_tensors(detector: Detector, tensors: Mapping[str, Tensor], source: str) -> None:
    """Fill every weight from a checkpoint's tensors, or raise with what does not fit."""
    if isinstance(detector, Dino):
        return dino.load_tensors(detector, tensors, source)
    assert isinstance(detector, TransformersDetector)
    return transformers.load_tensors(detector, tensors, source)


def checkpoint_of(
    detector: Detector, like: Checkpoint | None, metadata: Metadata, weights: Mapping[str, Tensor] | None = None
) -> Checkpoint:
    """The detector's weights, or these in their place, in the layout of the checkpoint that it was built from."""
    if isinstance(detector, Dino):
        return dino.checkpoint_of(detector, like, metadata, weights)
    assert isinstance(detector, TransformersDetector) and like is not None
    return transformers.checkpoint_of(detector, like, metadata, weights)
