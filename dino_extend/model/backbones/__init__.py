"""Backbones take (B, 3, H, W) images, return a list of (B, H, W, C) maps, and list their widths in `.widths`."""

from collections.abc import Sequence

from dino_extend.model.architecture import BackboneShape, FanShape, ResNetShape
from dino_extend.model.backbones.fan import Fan
from dino_extend.model.backbones.foreign import BuildableShape, ForeignBackbone
from dino_extend.model.backbones.resnet import ResNet


def build_backbone(shape: BackboneShape, levels: Sequence[int]) -> Fan | ResNet | ForeignBackbone:
    if isinstance(shape, FanShape):
        return Fan(shape, levels)
    if isinstance(shape, ResNetShape):
        return ResNet(shape, levels)
    if isinstance(shape, BuildableShape):
        return ForeignBackbone(shape)
    raise ValueError(f"The backbone {shape.source} has not been opened: use build_detector.")
