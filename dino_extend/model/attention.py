"""The transformer's two kinds of attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.model.layers import Linear
from dino_extend.model.pyramid import TokenGrid
from dino_extend.ops import deformable_attention


class DeformableAttention(nn.Module):
    """Each query reads a few points of each level, near its anchor (Zhu et al., 2021)."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.layout = (heads, levels, points)
        self.sampling_offsets = Linear(width, heads * levels * points * 2)
        self.attention_weights = Linear(width, heads * levels * points)
        self.value_proj = Linear(width, width)
        self.output_proj = Linear(width, width)
        self._start_as_a_star()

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
    def _start_as_a_star(self) -> None:
        """Each head starts out looking its own way, its points further and further out, with equal weights."""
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
    """Self-attention among the queries. Their positions say whom to look at, but are not passed on."""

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
