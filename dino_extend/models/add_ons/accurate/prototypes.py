"""Keeps a class quiet in scenes that training never showed, where the learnt scores are arbitrary.

A box loses score if its inside is unlike the class's mean object. What surrounds it does not count, so the class is
still found in new surroundings.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.models.add_ons.accurate.examples import Examples
from dino_extend.models.supervision import score_targets

MAX_FLOOR = 0.4  # the cosine similarity from which a box loses nothing
FLOOR_QUANTILE = 0.02  # a class of varied looks has a lower floor, which nearly all its labelled objects reach
SLOPE = 10.0  # logits lost for each unit of similarity under the floor


class Prototypes(nn.Module):
    means: Tensor  # (C, width) unit vectors; zero for a class without boxes
    floors: Tensor  # (C,)

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(num_classes, width))
        self.register_buffer("floors", torch.zeros(num_classes))

    def forward(self, descriptors: Tensor) -> Tensor:
        """(B, N, C) what to subtract from the logits."""
        return SLOPE * (self.floors - self._insides(descriptors) @ self.means.T).clamp(min=0)

    def _insides(self, descriptors: Tensor) -> Tensor:
        width = self.means.shape[1]
        return F.normalize(descriptors[..., -2 * width : -width].float(), dim=-1)

    @torch.no_grad()
    def fit(self, examples: Examples, earlier_share: float = 0) -> None:
        """The present values stand in for the `earlier_share` of all images that `examples` lack."""
        rows = []
        for features, targets in examples:
            wanted = score_targets(features.boxes[0].float(), targets)[0]
            rows.append((wanted[wanted.any(1)], self._insides(features.descriptors[0, wanted.any(1)])))
        weights, insides = map(torch.cat, zip(*rows, strict=True))
        for class_id in weights.any(0).nonzero()[:, 0].tolist():
            earlier, own = self.means[class_id], weights[:, class_id]
            mean = F.normalize(F.normalize(own @ insides, dim=0).lerp(earlier, earlier_share), dim=0)
            limit = float(self.floors[class_id] * (mean @ earlier)) if earlier_share and earlier.any() else MAX_FLOOR
            self.floors[class_id] = (insides[own > 0] @ mean).quantile(FLOOR_QUANTILE).clamp(max=limit)
            self.means[class_id] = mean
