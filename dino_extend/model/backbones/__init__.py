"""Backbones take (B, 3, H, W) images, return a list of (B, H, W, C) maps, and list their widths in `.widths`."""

from collections.abc import Sequence

from dino_extend.model.architecture import FanShape, ResNetShape
from dino_extend.model.backbones.fan import Fan
from dino_extend.model.backbones.resnet import ResNet


def build_backbone(shape: FanShape | ResNetShape, levels: Sequence[int]) -> Fan | ResNet:
    return Fan(shape, levels) if isinstance(shape, FanShape) else ResNet(shape, levels)
