"""The backbone's maps, brought to one width and laid end to end as tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.model.architecture import Architecture
from dino_extend.model.layers import Conv
from dino_extend.model.position import grid_code


class TokenGrid(NamedTuple):
    """Where each of the S tokens lies. Without padding, B is 1 here."""

    level_shapes: list[tuple[int, int]]  # (H, W) of each level
    padding: Tensor | None  # (B, S), true on padding
    valid_ratios: Tensor  # (B, L, 2) share of each level's width and height that is picture
    centres: Tensor  # (B, S, 2) x and y, in 0..1 of the picture without its padding


class Projection(nn.Module):
    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.conv = conv
        self.norm = nn.GroupNorm(32, conv.out_channels)
        nn.init.xavier_uniform_(conv.weight)

    def forward(self, x: Tensor) -> Tensor:
        # On the CPU, GroupNorm's channels-last kernel takes the variance in one pass and loses digits.
        return self.norm(self.conv(x).permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


class Pyramid(nn.Module):
    def __init__(self, architecture: Architecture, backbone_widths: Sequence[int]) -> None:
        super().__init__()
        width = architecture.width
        self.temperatures = (architecture.pe_temperature_h, architecture.pe_temperature_w)
        self.projections = nn.ModuleList(
            nn.Identity() if index in architecture.unprojected_levels else Projection(Conv(channels, width, 1))
            for index, channels in enumerate(backbone_widths)
        )
        for index in range(architecture.extra_levels):
            channels = width if index else backbone_widths[-1]
            self.projections.append(Projection(Conv(channels, width, 3, stride=2, padding=1)))
        self.level_embedding = nn.Parameter(torch.randn(architecture.num_levels, width))

    def forward(self, maps: list[Tensor], padding_mask: Tensor | None) -> tuple[Tensor, Tensor, TokenGrid]:
        """Returns the tokens (B, S, C), their position code, and their grid."""
        levels = [projection(level) for projection, level in zip(self.projections, maps, strict=False)]
        coarsest = maps[-1]
        for projection in self.projections[len(maps) :]:
            coarsest = projection(coarsest)
            levels.append(coarsest)
        valid = [self._valid_cells(level, padding_mask) for level in levels]
        position = [
            grid_code(cells, len(embedding), *self.temperatures) + embedding
            for cells, embedding in zip(valid, self.level_embedding, strict=True)
        ]
        return _join(levels), _join(position), _grid(valid, padded=padding_mask is not None)

    def _valid_cells(self, level: Tensor, padding_mask: Tensor | None) -> Tensor:
        """(B, H, W), 1 on the picture and 0 on padding."""
        if padding_mask is None:
            return self.level_embedding.new_ones(1, *level.shape[1:3])
        return F.interpolate((~padding_mask)[None].to(self.level_embedding.dtype), size=level.shape[1:3])[0]


def _join(levels: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(1, 2) for level in levels], dim=1)


def _grid(valid: list[Tensor], padded: bool) -> TokenGrid:
    ratios, centres = [], []
    for cells in valid:
        # At least one cell, so that a sliver of a picture divides by no zero.
        columns, rows = cells[:, 0].sum(1).clamp(min=1), cells[:, :, 0].sum(1).clamp(min=1)  # (B,)
        ratios.append(torch.stack([columns / cells.shape[2], rows / cells.shape[1]], dim=-1))
        ones = torch.ones_like(cells)
        x, y = ones.cumsum(2) - 0.5, ones.cumsum(1) - 0.5
        centres.append(torch.stack([x / columns[:, None, None], y / rows[:, None, None]], dim=-1))
    shapes = [(cells.shape[1], cells.shape[2]) for cells in valid]
    return TokenGrid(shapes, _join(valid) == 0 if padded else None, torch.stack(ratios, dim=1), _join(centres))
