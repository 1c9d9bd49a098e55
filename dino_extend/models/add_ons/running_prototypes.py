"""Keeps a dense head quiet in scenes that training never showed, where its scores are arbitrary.

As in the accurate add-on, a box loses score if its inside is unlike the class's mean object. These features are not
one known encoder's, so distance counts in units of the class's own spread, and the mean is gathered during the steps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import PaddedBoxes
from dino_extend.core.boxes import cell_shares
from dino_extend.core.free_sizes import length

MIN_SPREAD = 0.1  # in cosine distance, so that a class of one look, or with few boxes, is found in another light
SLOPE = 3.0  # logits lost for each spread of distance beyond the first


class RunningPrototypes(nn.Module):
    means: Tensor  # (C, width) of unit vectors, so its length is their mean cosine similarity to it
    counts: Tensor  # (C,) the objects in each mean

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(num_classes, width))
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.long))

    def forward(self, maps: Tensor, boxes: Tensor) -> Tensor:
        """(B, N, C) what to subtract from the logits. It is 0 for a class that has had no object."""
        with torch.autocast(maps.device.type, enabled=False):
            means = self.means.float()
            distances = 1 - _insides(maps, boxes) @ F.normalize(means, dim=-1).T
            spreads = (1 - means.norm(dim=-1)).clamp(min=MIN_SPREAD)
            return SLOPE * (distances / spreads - 1).clamp(min=0)

    @torch.no_grad()
    def learn(self, maps: Tensor, objects: PaddedBoxes) -> Tensor:
        """From one image's maps (1, width, H, W) and T objects, without padding. Returns (T,) what each now loses."""
        members = F.one_hot(objects.class_ids, len(self.counts))
        with torch.autocast(maps.device.type, enabled=False):
            sums, added = members.T.float() @ _insides(maps, objects.boxes[None])[0], members.sum(0)
        if self.training:
            self.counts += added
            self.means += (sums - added[:, None] * self.means) / self.counts.clamp(min=1)[:, None]
        return (self(maps, objects.boxes[None])[0] * members).sum(1)


def _insides(maps: Tensor, boxes: Tensor) -> Tensor:
    """(B, N, width) unit vectors: the mean feature in each box."""
    shares = cell_shares(boxes.float(), length(maps, 2), length(maps, 3))
    return F.normalize(shares @ maps.float().flatten(2).transpose(1, 2), dim=-1)
