"""The hybrid Fully Attentional Network (Zhou et al., 2022), on (B, H, W, C) maps throughout."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn

from dino_extend.core.free_sizes import at_least, size_of, sizes_are_free
from dino_extend.models.architecture import FanConfig
from dino_extend.models.layers import Conv, Linear, Recomputable, grid_encoding, in_slices
from dino_extend.ops import depthwise_convolution, self_attention

POSITION_FEATURES = 64
CLASS_BLOCKS = 2
TOKEN_SIDE = 16  # pixels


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

    def _mlp(self, tokens: Tensor) -> Tensor:
        return self.reduce(F.gelu(self.expand(self.norm(tokens))))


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


class TokenAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = Linear(width, width)
        self.kv = Linear(width, 2 * width)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(1, 2)
        parts = (self.q(tokens), *self.kv(tokens).chunk(2, dim=-1))
        return self.proj(self_attention(*(part.unflatten(-1, (self.heads, -1)) for part in parts)).reshape(x.shape))


class LocalMlp(nn.Module):
    """An MLP whose only non-linearity sits between two depthwise convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 4 * width
        self.fc1 = Linear(width, hidden)
        self.conv1 = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.bn = nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.gamma = nn.Parameter(torch.ones(hidden))
        self.fc2 = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(x)
        local = self.conv2(self.bn(F.gelu(self.conv1(hidden.permute(0, 3, 1, 2))))).permute(0, 2, 3, 1)
        return self.fc2(torch.addcmul(hidden, local, self.gamma.to(hidden.dtype)))


class ChannelAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.q = Linear(width, width)
        self.mlp_v = LocalMlp(width)
        self.norm_v = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        tokens, per_head = x.flatten(1, 2), (len(self.temperature), -1)
        query = self.q(tokens).softmax(1).unflatten(-1, per_head)  # (B, tokens, heads, channels)
        key = tokens.softmax(1).unflatten(-1, per_head).mean(-1, keepdim=True)
        gate = (query * key).sum(1).sigmoid() * self.temperature[:, 0]  # (B, heads, channels)
        return self.norm_v(self.mlp_v(x)) * gate.flatten(1)[:, None, None]


class FanBlock(Recomputable):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.token_attention = TokenAttention(width, heads)
        self.gamma1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.channel_attention = ChannelAttention(width, heads)
        self.gamma2 = nn.Parameter(torch.ones(width))
        self.drop_path = DropPath(0.0)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(x, self.drop_path(self.token_attention(self.norm1(x))), self.gamma1)
        return torch.addcmul(x, self.drop_path(self.channel_attention(self.norm2(x))), self.gamma2)


class ClassBlock(nn.Module):
    """What XCiT's class-attention block does to the patch tokens, which never see the class token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.gamma1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return 2 * self.norm2(torch.addcmul(x, self.norm1(x), self.gamma1))


class Fan(nn.Module):
    def __init__(self, config: FanConfig, levels: Sequence[int]) -> None:
        super().__init__()
        self.tapped_block = config.tapped_block
        self.stages = convnext_stages(config.stage_widths, config.stage_depths)
        self.to_tokens = Conv(config.stage_widths[-1], config.width, 2, stride=2)
        self.position = Conv(POSITION_FEATURES, config.width, 1)
        self.blocks = nn.ModuleList(FanBlock(config.width, config.heads) for _ in range(config.blocks))
        self.class_blocks = nn.Sequential(*(ClassBlock(config.width) for _ in range(CLASS_BLOCKS)))
        self.downsample = Conv(config.width, config.last_width, 3, stride=2, padding=1)
        self.widths = [(*config.stage_widths, config.width, config.last_width)[level] for level in levels]
        self.out_norms = nn.ModuleDict(
            {str(level): nn.LayerNorm(width) for level, width in zip(levels, self.widths, strict=True)}
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        # A very thin image would have no tokens. Boxes in 0..1 survive a stretch.
        if sizes_are_free() or min(images.shape[2:]) < TOKEN_SIDE:
            images = F.interpolate(images, [at_least(side, TOKEN_SIDE) for side in size_of(images)[::-1]])
        x = images.permute(0, 2, 3, 1).contiguous()
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        x = self.to_tokens(x)
        x = x + self.position(grid_encoding(self.position.weight.new_ones(1, *x.shape[1:3]), POSITION_FEATURES))
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == self.tapped_block:
                maps.append(x)
        maps.append(self.downsample(self.class_blocks(x)))
        return [norm(maps[int(level)]) for level, norm in self.out_norms.items()]
