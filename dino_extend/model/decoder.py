"""The decoder: each layer refines the queries' content and their boxes."""

import torch
from torch import Tensor, nn

from dino_extend.model.architecture import Architecture
from dino_extend.model.attention import DeformableAttention, QueryAttention
from dino_extend.model.encoder import Memory
from dino_extend.model.layers import MLP, FeedForward, Recomputable, in_full_precision, inverse_sigmoid
from dino_extend.model.position import box_code
from dino_extend.model.predictors import BoxHead


class DecoderLayer(Recomputable):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, heads = architecture.width, architecture.num_heads
        self.self_attention = QueryAttention(width, heads)
        self.self_attention_norm = nn.LayerNorm(width)
        self.cross_attention = DeformableAttention(width, heads, architecture.num_levels, architecture.decoder_points)
        self.cross_attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, architecture.feedforward_width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, position: Tensor, anchors: Tensor, memory: Memory, visible: Tensor | None) -> Tensor:
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, position, visible)))
        x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x + position, anchors, *memory)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class Decoder(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.width = width = architecture.width
        self.points = architecture.decoder_points
        self.eps = architecture.inverse_sigmoid_eps
        self.layers = nn.ModuleList(DecoderLayer(architecture) for _ in range(architecture.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.position = MLP(2 * width, width, width)
        self.box_head = BoxHead(width)

    def forward(self, x: Tensor, boxes: Tensor, memory: Memory, visible: Tensor | None) -> tuple[Tensor, Tensor]:
        """Every layer's features (layers, B, Q, C) and predicted boxes (layers, B, Q, 4)."""
        valid_ratios = memory.grid.valid_ratios.repeat(1, 1, 2)[:, None]  # (B, 1, L, 4)
        outputs: list[Tensor] = []
        references = [boxes]
        for layer in self.layers:
            if outputs:
                references.append(self._refine(references[-1].detach(), x))
            on_levels = references[-1].detach()[:, :, None] * valid_ratios  # (B, Q, L, 4)
            position = self.position(box_code(on_levels[:, :, 0], self.width // 2))
            anchors = torch.cat([on_levels[..., :2], on_levels[..., 2:] * (0.5 / self.points)], dim=-1)
            x = layer(x, position, anchors, memory, visible)
            outputs.append(x)
        features = self.norm(torch.stack(outputs))
        # The references are not detached here, so a layer's loss also trains the one before ("look forward twice").
        return features, self._refine(torch.stack(references), features)

    def _refine(self, boxes: Tensor, features: Tensor) -> Tensor:
        return (inverse_sigmoid(boxes, self.eps) + in_full_precision(self.box_head, features)).sigmoid()
