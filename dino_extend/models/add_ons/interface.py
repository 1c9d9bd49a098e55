"""What every add-on is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import penalise_duplicates
from dino_extend.core.detections import DetectorOutput
from dino_extend.models.protocol import Base, Losses, ParameterGroup, Stage
from dino_extend.spec import ModelSpec


class AddOn(nn.Module, ABC):
    """Detects its own classes, numbered from 0, from images and the frozen features of them."""

    num_queries: int
    stage: Stage | None  # of the base's maps that are its features; None if it reads only the images
    takes_padding = False

    @abstractmethod
    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        """Before NMS. `images` (B, 3, H, W) are at the add-on's size, and each of `features` begins with B too."""

    @abstractmethod
    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        """`features` has each image's own, without padding."""

    def suppress(self, logits: Tensor, boxes: Tensor, slack: float) -> Tensor:
        """NMS, since a short run does not teach any head to avoid duplicates."""
        return penalise_duplicates(logits, boxes, slack)

    def parameter_group(self, name: str) -> ParameterGroup:
        return "backbone" if name.startswith("backbone.") else "class_heads" if "class_head." in name else "add_on"
