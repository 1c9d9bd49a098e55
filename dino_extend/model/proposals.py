"""The first stage: the most object-like tokens give the queries their starting boxes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dino_extend.model.encoder import Memory
from dino_extend.model.layers import in_full_precision
from dino_extend.model.predictors import BoxHead, ClassHead
from dino_extend.model.pyramid import TokenGrid


class Proposals(nn.Module):
    def __init__(self, width: int, num_classes: int, active_rows: Sequence[int] | None) -> None:
        super().__init__()
        self.projection = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.class_head = ClassHead(width, num_classes, active_rows)
        self.box_head = BoxHead(width)

    def forward(self, memory: Memory, count: int) -> tuple[Tensor, Tensor]:
        """The class logits (B, count, C) and boxes (B, count, 4) of the best tokens, best first."""
        priors, unusable = token_boxes(memory.grid)
        tokens = memory.tokens.masked_fill(unusable, 0)
        with torch.no_grad():  # only the chosen tokens reach the loss, so only they need a backward pass
            chosen = self.rank(tokens, count)[..., None]
        features = self.features(tokens.take_along_dim(chosen, dim=1))
        prior_logits = priors.logit().masked_fill(unusable, math.inf).expand(len(tokens), -1, -1)
        box_logits = prior_logits.take_along_dim(chosen, dim=1) + in_full_precision(self.box_head, features)
        return in_full_precision(self.class_head, features), box_logits.sigmoid()

    def features(self, tokens: Tensor) -> Tensor:
        # Autocast may also cache the weight that it cast for `rank`, which has no gradient.
        return self.norm(in_full_precision(self.projection, tokens))

    def rank(self, tokens: Tensor, count: int) -> Tensor:
        """(B, count) indices of the tokens with the highest class logit."""
        scores = in_full_precision(self.class_head, self.features(tokens)).amax(-1)
        available = scores.shape[1]
        if available >= count:
            return scores.topk(count).indices
        return scores.topk(available).indices.repeat(1, math.ceil(count / available))[:, :count]


def token_boxes(grid: TokenGrid) -> tuple[Tensor, Tensor]:
    """A square (B, S, 4) on each token, and (B, S, 1) whether it is padding or too near the edge to use."""
    sides = [grid.centres.new_full((h * w, 2), 0.05 * 2**level) for level, (h, w) in enumerate(grid.level_shapes)]
    boxes = torch.cat([grid.centres, torch.cat(sides).expand_as(grid.centres)], dim=-1)
    unusable = ((boxes <= 0.01) | (boxes >= 0.99)).any(-1)
    if grid.padding is not None:
        unusable = unusable | grid.padding
    return boxes, unusable[..., None]
