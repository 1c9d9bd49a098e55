"""The deformable encoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dino_extend.model.architecture import Architecture
from dino_extend.model.attention import DeformableAttention
from dino_extend.model.layers import FeedForward, Recomputable
from dino_extend.model.pyramid import TokenGrid


class Memory(NamedTuple):
    """All that the queries can know of a batch of pictures."""

    tokens: Tensor  # (B, S, C)
    grid: TokenGrid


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
    # Filled on the device: a tensor made from a list would stop the host to copy it.
    cells = torch.stack([centres.new_full((), 1 / side) for shape in grid.level_shapes for side in reversed(shape)])
    return torch.cat([centres, cells.view(-1, 2).expand_as(centres)], dim=-1)
