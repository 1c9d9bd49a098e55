"""Backbones take (B, 3, H, W) images, return a list of (B, H, W, C) maps, and list their widths in `.widths`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models import resnet

from dino_extend.models.architecture import Architecture, BackboneConfig, FanConfig, ResNetConfig, SwinConfig
from dino_extend.models.backbones.fan import Fan
from dino_extend.models.backbones.foreign import BuildableConfig, ForeignBackbone
from dino_extend.models.backbones.swin import Swin
from dino_extend.models.layers import Recomputable, batch_norms


class Stage(Recomputable, nn.Sequential):
    pass


class ResNet(nn.Module):
    def __init__(self, config: ResNetConfig, levels: Sequence[int]) -> None:
        super().__init__()
        block = resnet.Bottleneck if config.bottleneck else resnet.BasicBlock
        body = resnet.ResNet(block, list(config.stage_depths))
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


def build_backbone(config: BackboneConfig, levels: Sequence[int]) -> Fan | ResNet | Swin | ForeignBackbone:
    if isinstance(config, FanConfig):
        return Fan(config, levels)
    if isinstance(config, ResNetConfig):
        return ResNet(config, levels)
    if isinstance(config, SwinConfig):
        return Swin(config, levels)
    if isinstance(config, BuildableConfig):
        return ForeignBackbone(config)
    raise ValueError(f"The backbone {config.source} has not been opened: use build_detector.")


def backbone_of(architecture: Architecture) -> Fan | ResNet | Swin | ForeignBackbone:
    """With the parts frozen that were frozen when the detector was first trained."""
    backbone = build_backbone(architecture.backbone, architecture.backbone_levels)
    if isinstance(backbone, ResNet | Swin):
        frozen: list[nn.Module] = [backbone.stem, *backbone.stages][: architecture.frozen_stages]
        for part in (*frozen, *(batch_norms(backbone) if architecture.frozen_norms else ())):
            part.requires_grad_(False)
    return backbone
