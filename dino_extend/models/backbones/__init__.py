"""Backbones take (B, 3, H, W) images, return a list of (B, H, W, C) maps, and list their widths in `.widths`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models import resnet

from dino_extend.models.architecture import BackboneConfig, FanConfig, ResNetConfig
from dino_extend.models.backbones.fan import Fan
from dino_extend.models.backbones.foreign import BuildableConfig, ForeignBackbone
from dino_extend.models.layers import Recomputable


class Stage(Recomputable, nn.Sequential):
    pass


class ResNet(nn.Module):
    def __init__(self, shape: ResNetConfig, levels: Sequence[int]) -> None:
        super().__init__()
        block = resnet.Bottleneck if shape.bottleneck else resnet.BasicBlock
        body = resnet.ResNet(block, list(shape.stage_depths))
        self.stem = nn.Sequential(body.conv1, body.bn1, body.relu, body.maxpool)
        self.stages = nn.ModuleList(Stage(*stage) for stage in (body.layer1, body.layer2, body.layer3, body.layer4))
        self.levels = tuple(levels)
        self.widths = [64 * 2**level * block.expansion for level in levels]
        body.conv1.requires_grad_(False)  # as in TAO

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images.contiguous(memory_format=torch.channels_last))
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x.permute(0, 2, 3, 1))
        return [maps[level] for level in self.levels]


def build_backbone(shape: BackboneConfig, levels: Sequence[int]) -> Fan | ResNet | ForeignBackbone:
    if isinstance(shape, FanConfig):
        return Fan(shape, levels)
    if isinstance(shape, ResNetConfig):
        return ResNet(shape, levels)
    if isinstance(shape, BuildableConfig):
        return ForeignBackbone(shape)
    raise ValueError(f"The backbone {shape.source} has not been opened: use build_detector.")
