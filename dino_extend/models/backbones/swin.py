"""The Swin Transformer (Liu et al., 2021) as detectors use it, on (B, H, W, C) maps throughout.

The attention and the patch merging are timm's. The block is not, since timm's and torchvision's classifiers stop
shifting once a map fits in one window, and detectors' weights were trained with the shift at every size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from timm.models.swin_transformer import PatchMerging, WindowAttention, window_partition, window_reverse
from torch import Tensor, nn

from dino_extend.models.architecture import SwinConfig
from dino_extend.models.layers import Conv, Recomputable

PATCH_SIDE = 4  # pixels
MASKED_LOGIT = -100.0


class SwinBlock(Recomputable):
    def __init__(self, width: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.window, self.shift = window, shift
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window_size=window)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, 4 * width)
        self.drop_path = DropPath(0.0)

    def forward(self, x: Tensor, seams: Tensor) -> Tensor:
        x = x + self.drop_path(self._attend(self.norm1(x), seams))
        return x + self.drop_path(self.mlp(self.norm2(x)))

    def _attend(self, x: Tensor, seams: Tensor) -> Tensor:
        (height, width), window = x.shape[1:3], (self.window, self.window)
        x = F.pad(x, (0, 0, 0, _shortfall(width, self.window), 0, _shortfall(height, self.window)))
        if self.shift:
            x = x.roll((-self.shift, -self.shift), dims=(1, 2))
        windows = window_partition(x, window).flatten(1, 2)  # (B x windows, tokens, C)
        x = window_reverse(self.attn(windows, seams if self.shift else None), window, x.shape[1], x.shape[2])
        if self.shift:
            x = x.roll((self.shift, self.shift), dims=(1, 2))
        return x[:, :height, :width]


class SwinStage(nn.Module):
    def __init__(self, width: int, depth: int, heads: int, window: int, is_last: bool) -> None:
        super().__init__()
        self.window, self.shift = window, window // 2
        self.blocks = nn.ModuleList(SwinBlock(width, heads, window, self.shift * (index % 2)) for index in range(depth))
        self.downsample = nn.Identity() if is_last else PatchMerging(width)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """This stage's map, and the next stage's input."""
        seams = self._seams(x)
        for block in self.blocks:
            x = block(x, seams)
        return x, self.downsample(x)

    def _seams(self, x: Tensor) -> Tensor:
        """(windows, tokens, tokens) attention mask between the tokens that the shift wraps around and the others."""
        sides = (side + _shortfall(side, self.window) for side in x.shape[1:3])
        rows, columns = ((torch.arange(side, device=x.device) >= side - self.shift).to(x.dtype) for side in sides)
        regions = (2 * rows[:, None] + columns)[None, :, :, None]
        regions = window_partition(regions, (self.window, self.window)).flatten(1)
        return (regions[:, None] != regions[:, :, None]).to(x.dtype) * MASKED_LOGIT


class Swin(nn.Module):
    def __init__(self, config: SwinConfig, levels: Sequence[int]) -> None:
        super().__init__()
        widths = config.stage_widths
        self.stem = nn.Sequential(Conv(3, config.width, PATCH_SIDE, stride=PATCH_SIDE), nn.LayerNorm(config.width))
        self.stages = nn.ModuleList(
            SwinStage(width, depth, heads, config.window, is_last=width == widths[-1])
            for width, depth, heads in zip(widths, config.stage_depths, config.stage_heads, strict=True)
        )
        self.widths = [widths[level] for level in levels]
        self.out_norms = nn.ModuleDict({str(level): nn.LayerNorm(widths[level]) for level in levels})

    def forward(self, images: Tensor) -> list[Tensor]:
        below, right = (_shortfall(side, PATCH_SIDE) for side in images.shape[2:])
        x = self.stem(F.pad(images, (0, right, 0, below)).permute(0, 2, 3, 1))
        maps = []
        for stage in self.stages:
            level, x = stage(x)
            maps.append(level)
        return [norm(maps[int(level)]) for level, norm in self.out_norms.items()]


def _shortfall(side: int, multiple: int) -> int:
    """The padding that makes `side` a multiple. No operand is negative, as an export may truncate the division."""
    return (multiple - side % multiple) % multiple
