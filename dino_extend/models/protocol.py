"""What the rest of the package knows of a model: a `Detector` runs, a `Student` trains, and a `Base` takes add-ons."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput, QuerySet, select_top
from dino_extend.core.devices import explained_gpu_errors, require_kernels
from dino_extend.spec import ModelSpec

ParameterGroup = Literal["detector", "backbone", "class_heads", "add_on"]
Stage = Literal["backbone", "encoder"]  # whose output an add-on reads
# Given a name for a frozen function, one (3, H, W) image and that function, its tensors: computed or remembered.
Memo = Callable[[str, Tensor, Callable[[Tensor], Sequence[Tensor]]], list[Tensor]]


class Predictor(Protocol):
    """Enough to evaluate: a `Detector`, an ONNX file or a TensorRT engine."""

    @property
    def classes(self) -> list[str]: ...

    def __call__(self, images: Tensor) -> DetectorOutput: ...

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]: ...


class Distillation(NamedTuple):
    teacher: "Network"  # of the same family and on the same device, with the old classes alone
    weight: float
    classes: Mapping[str, Tensor]  # by image path, (the teacher's classes,) bool: those that its labels do not cover


@dataclass(frozen=True)
class LossOptions:
    """What a retention strategy asks of the loss. Each tuple has one entry per class, or none."""

    class_weights: tuple[float, ...] = ()
    iou_targets: tuple[bool, ...] = ()  # a matched query's target score is its IoU, rather than 1
    distillation: Distillation | None = None


class Losses(NamedTuple):
    total: Tensor
    matching: Tensor  # (stages, 3) unweighted class, L1 and GIoU terms; the final predictions come last
    denoising: Tensor | None = None  # (layers, 3)


class Detector(nn.Module, ABC):
    """A query-based detector. One whose classes share a softmax returns their log-odds as `pred_logits`."""

    classes: list[str]  # the columns of `pred_logits`
    query_sets: tuple[QuerySet, ...]  # the base's queries, then each add-on's

    @abstractmethod
    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        """`images` (B, 3, H, W) are normalised; `padding_mask` (B, H, W) is true on padding."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to` and `cuda` ends here, a Trainer's too. A GPU that cannot run the model is refused."""
        with explained_gpu_errors():
            moved = super()._apply(fn, recurse)
        require_kernels(next(self.parameters(), torch.empty(0)).device)
        return moved

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (B, K), labels (B, K) and corner boxes (B, K, 4) in 0..1: each query set's top `count`."""
        return select_top(output, self.query_sets, count)

    def outputs_within(self, images: Tensor, margin: float) -> list[DetectorOutput]:
        """The output, and those that a rounding error of `margin` could give by tipping a comparison."""
        return [self(images)]

    def caching(self, memo: Memo) -> AbstractContextManager:
        """Within this, whatever is frozen runs through `memo`."""
        return nullcontext()


class Base(Detector):
    """A detector that can show its (B, H, W, C) feature maps, finest first."""

    cache_salt = ""  # sets its outputs apart in a cache, where its weights do not determine them

    @abstractmethod
    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]: ...

    @abstractmethod
    def forward_with_maps(
        self, images: Tensor, padding_mask: Tensor | None = None
    ) -> tuple[DetectorOutput, dict[Stage, list[Tensor]]]: ...

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self.forward_with_maps(images, padding_mask)[0]

    def fitted(self, images: Tensor) -> Tensor:
        """At the nearest size that the model takes."""
        return images

    def weight_bytes(self) -> int:
        """0 if that is not known."""
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))


class Student(Detector):
    """What the Lightning module trains: a whole network, or the add-ons of an extended model."""

    may_skip_weights = True  # whether some trainable weights may get no gradient, which DDP must be told

    @abstractmethod
    def loss(self, batch: Batch, settings: ModelSpec, options: LossOptions) -> Losses:
        """Raises FloatingPointError if the predictions are not finite."""

    @abstractmethod
    def parameter_group(self, name: str) -> ParameterGroup:
        """Which learning rate the parameter takes."""

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        """Set dropout, stochastic depth, activation checkpointing and compilation, where the model has them."""

    def encode(self, images: Tensor) -> object:
        """Run the part whose activations grow with the image, to measure them."""
        return self(images)


class Network(Base, Student):
    """A detector whose own weights can train, in `distill` and `off`. Each family implements this."""

    backbone: nn.Module

    def add_nms(self, class_ids: Iterable[int]) -> None:
        """To `select`. It cannot be in the weights, which the family's own framework must load."""
        (queries,) = self.query_sets
        self.query_sets = (replace(queries, nms_columns=tuple(sorted({*queries.nms_columns, *class_ids}))),)

    @abstractmethod
    def shift_class_bias(self, class_ids: Sequence[int], final: float, proposal: float) -> None:
        """Add to these classes' logits: the final ones, and any that rank proposals."""

    def train_only_classes(self, class_ids: Sequence[int]) -> None:
        """Freeze the other rows of the class heads, if the family forgets less that way."""

    def projected_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        """The linear layers and 1 x 1 convolutions whose updates are projected, if the family trains that way."""
        return {}


def check_inputs(images: Tensor, padding_mask: Tensor | None) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise ValueError(
            f"images must be normalised floats of shape (B, 3, H, W), not {images.dtype} {list(images.shape)}"
        )
    expected = [images.shape[0], *images.shape[2:]]
    if padding_mask is not None and (padding_mask.dtype != torch.bool or list(padding_mask.shape) != expected):
        raise ValueError(
            f"padding_mask must be boolean, of shape {expected}, not {padding_mask.dtype} {list(padding_mask.shape)}"
        )
