"""The feature pyramid, the attention layers and the deformable encoder."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.models.architecture import Architecture
from dino_extend.models.layers import Conv, FeedForward, Linear, Recomputable, grid_encoding
from dino_extend.ops import deformable_attention


class TokenGrid(NamedTuple):
    """Where each of the S tokens lies. Without padding, B is 1 here."""

    level_shapes: list[tuple[int, int]]  # (H, W) of each level
    padding: Tensor | None  # (B, S), true on padding
    valid_ratios: Tensor  # (B, L, 2) fraction of each level's width and height that is image
    centres: Tensor  # (B, S, 2) x and y, in 0..1 of the image without its padding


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
        width, conv = architecture.width, partial(Conv, bias=architecture.projection_bias)
        self.encoding = (architecture.pe_temperature_h, architecture.pe_temperature_w, architecture.pe_offset)
        self.projections = nn.ModuleList(
            nn.Identity() if index in architecture.unprojected_levels else Projection(conv(channels, width, 1))
            for index, channels in enumerate(backbone_widths)
        )
        for index in range(architecture.extra_levels):
            channels = width if index else backbone_widths[-1]
            self.projections.append(Projection(conv(channels, width, 3, stride=2, padding=1)))
        self.level_embedding = nn.Parameter(torch.randn(architecture.num_levels, width))

    def forward(self, maps: list[Tensor], padding_mask: Tensor | None) -> tuple[Tensor, Tensor, TokenGrid]:
        """Returns the tokens (B, S, C), their positional encoding, and their grid."""
        levels = [projection(level) for projection, level in zip(self.projections, maps, strict=False)]
        coarsest = maps[-1]
        for projection in self.projections[len(maps) :]:
            coarsest = projection(coarsest)
            levels.append(coarsest)
        valid = [_valid_cells(level, padding_mask, self.level_embedding.dtype) for level in levels]
        position = [
            grid_encoding(cells, len(embedding), *self.encoding) + embedding
            for cells, embedding in zip(valid, self.level_embedding, strict=True)
        ]
        return _join(levels), _join(position), _grid(valid, padded=padding_mask is not None)


def _valid_cells(level: Tensor, padding_mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(B, H, W), 1 on the image and 0 on padding."""
    if padding_mask is None:
        return level.new_ones(1, *level.shape[1:3], dtype=dtype)
    return F.interpolate((~padding_mask)[None].to(dtype), size=level.shape[1:3])[0]


def _join(levels: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(1, 2) for level in levels], dim=1)


def _grid(valid: list[Tensor], padded: bool) -> TokenGrid:
    ratios, centres = [], []
    for cells in valid:
        # At least one cell, so that a very thin image causes no division by zero.
        columns, rows = cells[:, 0].sum(1).clamp(min=1), cells[:, :, 0].sum(1).clamp(min=1)  # (B,)
        ratios.append(torch.stack([columns / cells.shape[2], rows / cells.shape[1]], dim=-1))
        ones = torch.ones_like(cells)
        x, y = ones.cumsum(2) - 0.5, ones.cumsum(1) - 0.5
        centres.append(torch.stack([x / columns[:, None, None], y / rows[:, None, None]], dim=-1))
    shapes = [(cells.shape[1], cells.shape[2]) for cells in valid]
    return TokenGrid(shapes, _join(valid) == 0 if padded else None, torch.stack(ratios, dim=1), _join(centres))


class DeformableAttention(nn.Module):
    """Each query reads a few points of each level, near its anchor (Zhu et al., 2021)."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.layout = (heads, levels, points)
        self.sampling_offsets = Linear(width, heads * levels * points * 2)
        self.attention_weights = Linear(width, heads * levels * points)
        self.value_proj = Linear(width, width)
        self.output_proj = Linear(width, width)
        self._reset_parameters()

    def forward(self, queries: Tensor, anchors: Tensor, tokens: Tensor, grid: TokenGrid) -> Tensor:
        """`anchors` (B, Q, L, 4) hold, for each level, a centre and the length of a unit offset."""
        value = self.value_proj(tokens)
        if grid.padding is not None:
            value = value.masked_fill(grid.padding[..., None], 0)
        offsets = self.sampling_offsets(queries).unflatten(-1, (*self.layout, 2))
        logits = self.attention_weights(queries).unflatten(-1, self.layout)
        value = value.unflatten(-1, (self.layout[0], -1))
        return self.output_proj(deformable_attention(value, grid.level_shapes, offsets, logits, anchors))

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts with its own direction, with points at increasing distances and equal weights."""
        heads, levels, points = self.layout
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf, dim=-1)
        star = directions[:, None, None] * torch.arange(1, points + 1)[:, None]  # (heads, 1, points, 2)
        self.sampling_offsets.bias.copy_(star.expand(-1, levels, -1, -1).flatten())
        for zeroed in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            zeroed.zero_()
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            projection.bias.zero_()


class QueryAttention(nn.Module):
    """Self-attention among the queries. The positional encoding is added to queries and keys, not to values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, content: Tensor, position: Tensor, visible: Tensor | None) -> Tensor:
        placed = content + position
        projections = zip(
            (placed, placed, content), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True
        )
        query, key, value = (F.linear(*part).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in projections)
        dropout = self.dropout.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=visible, dropout_p=dropout)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class Memory(NamedTuple):
    """The encoder's output for a batch of images."""

    tokens: Tensor  # (B, S, C)
    grid: TokenGrid

    def maps(self) -> list[Tensor]:
        """Each level's (B, H, W, C) tokens."""
        shapes = self.grid.level_shapes
        levels = self.tokens.split([height * width for height, width in shapes], dim=1)
        return [level.unflatten(1, shape) for level, shape in zip(levels, shapes, strict=True)]

    @staticmethod
    def of_maps(maps: Sequence[Tensor], padding_mask: Tensor | None, dtype: torch.dtype) -> "Memory":
        """The reverse of `maps`. The grid is in `dtype`."""
        valid = [_valid_cells(level, padding_mask, dtype) for level in maps]
        return Memory(_join(maps), _grid(valid, padded=padding_mask is not None))

    @staticmethod
    def of_images(images: Sequence[Sequence[Tensor]], padded: bool) -> "Memory":
        """From each image's (H, W, C) maps."""
        ones = [[level.new_ones(*level.shape[:2], 1) for level in maps] for maps in (images if padded else images[:1])]
        return Memory(_join(pad_maps(images)), _grid([cells[..., 0] for cells in pad_maps(ones)], padded))


def pad_maps(images: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each image's (H, W, C) maps -> each level's (B, H, W, C), with zeros at the bottom and right."""
    levels = []
    for maps in zip(*images, strict=True):
        height, width = (max(one.shape[axis] for one in maps) for axis in (0, 1))
        levels.append(torch.stack([F.pad(one, (0, 0, 0, width - one.shape[1], 0, height - len(one))) for one in maps]))
    return levels


class EncoderLayer(Recomputable):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, heads = architecture.width, architecture.num_heads
        self.attention = DeformableAttention(width, heads, architecture.num_levels, architecture.encoder_points)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, architecture.feedforward_width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, position: Tensor, anchors: Tensor, grid: TokenGrid) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x + position, anchors, x, grid)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class Encoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer(architecture) for _ in range(architecture.encoder_layers))

    def forward(self, tokens: Tensor, position: Tensor, grid: TokenGrid) -> Memory:
        anchors = _anchors(grid).expand(len(tokens), -1, -1, -1).contiguous()
        for layer in self.layers:
            tokens = layer(tokens, position, anchors, grid)
        return Memory(tokens, grid)


def _anchors(grid: TokenGrid) -> Tensor:
    """(B, S, L, 4): each token's own place on every level, with offsets counted in that level's cells."""
    centres = grid.centres[:, :, None] * grid.valid_ratios[:, None]
    # Filled on the device: a tensor made from a list would force a host sync.
    cells = torch.stack([centres.new_full((), 1 / side) for shape in grid.level_shapes for side in reversed(shape)])
    return torch.cat([centres, cells.view(-1, 2).expand_as(centres)], dim=-1)
