"""The fast add-on for a base that cannot show its feature maps: the dense head, on a small backbone of its own."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.resizing import resized
from dino_extend.models.add_ons.config import DenseConfig
from dino_extend.models.add_ons.dense import DenseAddOn
from dino_extend.models.protocol import Base, Losses, Stage
from dino_extend.spec import ModelSpec


class FrozenBackbone(nn.Module):
    def __init__(self, body: nn.Module, normalisation: Preprocessing, side: int) -> None:
        super().__init__()
        self.body, self.normalisation, self.side = body, normalisation, side
        self.requires_grad_(False).eval()
        weights = sum(float(weight.double().abs().sum()) for weight in body.parameters())
        self.key = f"backbone {side} {weights}"  # of its features in the cache

    def forward(self, images: Tensor) -> list[Tensor]:
        """From (B, 3, H, W) RGB in 0..1: the normalised square that it is stretched to, and then its maps."""
        pixels = self.normalisation.standardise(resized(images, (self.side, self.side)))
        return [pixels, *self.feature_maps(pixels, "backbone")]

    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]:
        """As a base's."""
        return [level.permute(0, 2, 3, 1) for level in self.body(images)]


class PretrainedAddOn(DenseAddOn):
    """Its features are a `FrozenBackbone`'s. They include its pixels, so it works beside any base."""

    def __init__(self, num_classes: int, backbone: FrozenBackbone) -> None:
        super().__init__(DenseConfig(has_stem=True), num_classes, cast(Base, backbone))
        self.stage = None

    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        return super().detect(features[0], features[1:])

    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        pixels, *maps = (torch.stack(level) for level in zip(*features, strict=True))
        return self._dense_loss(self._everywhere(pixels, maps).each_image(), batch.targets)
