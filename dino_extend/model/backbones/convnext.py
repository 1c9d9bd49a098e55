"""The ConvNeXt stages that FAN starts with, on (B, H, W, C) maps."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.model.layers import Conv, Recomputable, in_slices
from dino_extend.ops import depthwise_convolution


class UnbiasedLayerNorm(nn.LayerNorm):
    """Divides the variance by C - 1, as FAN's weights were trained, at the speed of an ordinary LayerNorm."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)
        self.ratio = (width - 1) / width

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * math.sqrt(self.ratio)
        return F.layer_norm(x, self.normalized_shape, weight, self.bias, self.eps * self.ratio)


class DepthwiseConv(nn.Conv2d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, 7, padding=3, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return depthwise_convolution(x, self.weight, cast(Tensor, self.bias))


class ConvNeXtBlock(Recomputable):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = DepthwiseConv(width)
        self.norm = UnbiasedLayerNorm(width)
        self.expand = Conv(width, 4 * width, 1)
        self.reduce = Conv(4 * width, width, 1)
        self.gamma = nn.Parameter(torch.full((width,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, in_slices(self._mlp, self.depthwise(x), self.expand.out_channels), self.gamma)

    def _mlp(self, rows: Tensor) -> Tensor:
        return self.reduce(F.gelu(self.expand(self.norm(rows))))


class ConvNeXtStage(nn.Module):
    def __init__(self, entry: nn.Module, width: int, depth: int) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.entry(x))


def convnext_stages(widths: tuple[int, ...], depths: tuple[int, ...]) -> nn.ModuleList:
    """Two stages, of strides 4 and 8. Only the stem's norm is an ordinary one."""
    stem = nn.Sequential(Conv(3, widths[0], 4, stride=4), nn.LayerNorm(widths[0], eps=1e-6))
    downsample = nn.Sequential(UnbiasedLayerNorm(widths[0]), Conv(widths[0], widths[1], 2, stride=2))
    return nn.ModuleList(ConvNeXtStage(*stage) for stage in zip((stem, downsample), widths, depths, strict=True))
