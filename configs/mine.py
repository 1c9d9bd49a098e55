"""A backbone and an augmentation of your own, as own_backbone.yaml names them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional


class SmallBackbone(nn.Module):
    """Any module will do that turns (B, 3, H, W) into feature maps. Their channels and strides are discovered."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(8, after), nn.ReLU())
            for before, after in pairwise((3, 16, 32, 64, 128, 256))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-3:]  # at strides 8, 16 and 32


def small_backbone() -> nn.Module:
    return SmallBackbone()


def sensor_noise(strength: float) -> Callable[[Any, dict[str, Any]], tuple[Tensor, dict[str, Any]]]:
    """A factory: it takes the entry's arguments and returns the transform."""

    def transform(image: Any, target: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        pixels = functional.to_dtype(functional.to_image(image), torch.float32, scale=True)
        # A transform that moves pixels must move target["boxes"] too.
        return (pixels + strength * torch.randn_like(pixels)).clamp(0, 1), target

    return transform
