"""The model interface for training, retention, evaluation and export. A detector family implements `Detector`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput, QuerySet, select_top
from dino_extend.core.devices import explained_gpu_errors, require_kernels
from dino_extend.models.architecture import BranchDepth
from dino_extend.spec import ModelSpec

SHORT_DENOISING_GROUPS = 10  # for a head on cached features, where denoising would take most of a step

ParameterGroup = Literal["detector", "backbone", "class_heads", "branch"]


class Predictor(Protocol):
    """Enough to evaluate: a `Detector`, an ONNX file or a TensorRT engine."""

    @property
    def classes(self) -> list[str]: ...

    def __call__(self, images: Tensor) -> DetectorOutput: ...

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]: ...


class FrozenFeatures(NamedTuple):
    """What a branch of this depth takes from the frozen detector."""

    depth: BranchDepth
    images: list[list[Tensor]]  # each image's (H, W, C) maps, finest first


class Distillation(NamedTuple):
    teacher: "Detector"  # of the same family and on the same device, with the old classes alone
    weight: float
    images: Collection[str]  # the paths of those on which the student must follow it
    class_weight: float  # of the scores, within this loss


@dataclass(frozen=True)
class LossOptions:
    """What a retention strategy asks of the loss. Each tuple has one entry per trained class, or none."""

    class_weights: tuple[float, ...] = ()
    iou_targets: tuple[bool, ...] = ()  # a matched query's target score is its IoU, rather than 1
    max_denoising_groups: int | None = None
    distillation: Distillation | None = None
    sync_ranks: bool = True  # false where one rank trains by itself


class Losses(NamedTuple):
    total: Tensor
    matching: Tensor  # (stages, 3) unweighted class, L1 and GIoU terms; the final predictions come last
    denoising: Tensor | None = None  # (layers, 3)


class OutputLayers(NamedTuple):
    """The last linear layers of the head that trains."""

    classes: nn.Linear
    boxes: nn.Linear | None  # only one whose output is added to the logits of a reference box


class HeadFeatures(NamedTuple):
    """One image's predictions from the head that trains, and the inputs of its `OutputLayers`."""

    logits: Tensor  # (Q, C)
    boxes: Tensor  # (Q, 4) centre x, centre y, width, height in 0..1
    class_inputs: Tensor  # (Q, width)
    box_inputs: Tensor  # (uses, Q, width): for each reference box that is refined, then for the final box


class Detector(nn.Module, ABC):
    """A query-based detector. One whose classes share a softmax returns their log-odds as `pred_logits`.

    The head that trains is the newest branch, if there is one. A branch numbers its own classes from 0.
    """

    classes: list[str]  # the columns of `pred_logits`
    backbone: nn.Module
    query_sets: tuple[QuerySet, ...]  # the detector's own queries, then each branch's

    @abstractmethod
    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        """`images` (B, 3, H, W) are normalised; `padding_mask` (B, H, W) is true on padding."""

    @abstractmethod
    def forward_from(self, images: Tensor, frozen: FrozenFeatures | None) -> DetectorOutput:
        """As `forward` without padding, but what is in `frozen` is not computed again."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to` and `cuda` ends here, a Trainer's too. A GPU that cannot run the model is refused."""
        with explained_gpu_errors():
            moved = super()._apply(fn, recurse)
        require_kernels(next(self.parameters()).device)
        return moved

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (B, K), labels (B, K) and corner boxes (B, K, 4) in 0..1: each query set's top `count`."""
        return select_top(output, self.query_sets, count)

    @property
    def has_branches(self) -> bool:
        return len(self.query_sets) > 1

    @property
    @abstractmethod
    def newest_head(self) -> nn.Module:
        """The head that trains: all that follows the encoder."""

    @abstractmethod
    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> Any:
        """The image features that the head that trains reads."""

    @abstractmethod
    def frozen_features(self, image: Tensor, depth: BranchDepth) -> list[Tensor]:
        """The (H, W, C) maps of a normalised (3, H, W) image that a `decoder` or an `encoder` branch reads."""

    @abstractmethod
    def loss(
        self, batch: Batch, settings: ModelSpec, options: LossOptions, frozen: FrozenFeatures | None = None
    ) -> Losses:
        """Raises FloatingPointError if the predictions are not finite."""

    @abstractmethod
    def distillation_loss(
        self, batch: Batch, distillation: Distillation, frozen: FrozenFeatures, teacher_frozen: FrozenFeatures
    ) -> Tensor:
        """That part of `loss` alone, from both models' features."""

    @abstractmethod
    def parameter_group(self, name: str) -> ParameterGroup:
        """Which learning rate the parameter takes."""

    @property
    def may_skip_weights(self) -> bool:
        """Whether some trainable weights may get no gradient, which DDP must be told."""
        return True

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        """Set dropout, stochastic depth, activation checkpointing and compilation, where the family has them."""

    @abstractmethod
    def shift_class_bias(self, class_ids: Sequence[int], final: float, proposal: float) -> None:
        """Add to these classes' logits in the head that trains: the final ones, and any that rank proposals."""

    def train_only_classes(self, class_ids: Sequence[int]) -> None:
        """Freeze the other rows of the class heads, if the family forgets less that way."""

    def projected_layers(self) -> dict[str, nn.Linear | nn.Conv2d]:
        """The linear layers and 1 x 1 convolutions whose updates are projected, if the family trains that way."""
        return {}

    @abstractmethod
    def output_layers(self) -> OutputLayers: ...

    @abstractmethod
    def head_features(self, image: Tensor, frozen: FrozenFeatures | None = None) -> HeadFeatures:
        """On the CPU, for one normalised (3, H, W) image."""

    @abstractmethod
    def with_branch(self, class_ids: Sequence[int], depth: BranchDepth = "decoder") -> "Detector":
        """A frozen copy with one more, trainable, query set for these classes. Its other outputs are unchanged."""

    @abstractmethod
    def without_branches(self) -> "Detector":
        """A detector with one query set and the same classes. Those of the branches are untrained in it."""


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
