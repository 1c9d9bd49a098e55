"""Keeps a dense head quiet in scenes that training never showed, where its scores are arbitrary.

As in the accurate add-on, a box loses score if its inside is unlike the class's objects. These features tell objects
apart less well, so a class has several prototypes, which online k-means finds during the steps. They are no one known
encoder's either, so distance counts in units of the class's own spread.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import PaddedBoxes
from dino_extend.core.boxes import cell_shares
from dino_extend.core.free_sizes import length

CLUSTERS = 4  # of each class
MIN_SPREAD = 0.1  # in cosine distance, so that a class of one look, or with few boxes, is found in another light
SLOPE = 20.0  # logits lost for each spread of distance beyond the first


class RunningPrototypes(nn.Module):
    means: Tensor  # (C, CLUSTERS, width) of unit vectors, so a mean's length is their mean cosine similarity to it
    counts: Tensor  # (C, CLUSTERS) the objects in each mean

    def __init__(self, num_classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(num_classes, CLUSTERS, width))
        self.register_buffer("counts", torch.zeros(num_classes, CLUSTERS, dtype=torch.long))

    def forward(self, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """(B, N, C) what to subtract from the logits. It is 0 for a class that has had no object."""
        with torch.autocast(boxes.device.type, enabled=False):
            return self._penalties(_insides(maps, boxes))

    @torch.no_grad()
    def learn(self, maps: Sequence[Tensor], objects: PaddedBoxes) -> Tensor:
        """From one image's maps (1, channels, H, W) and T objects, without padding. Returns (T,) what each loses."""
        with torch.autocast(objects.boxes.device.type, enabled=False):
            insides, class_ids = _insides(maps, objects.boxes[None])[0], objects.class_ids
            if self.training:
                similarities = (F.normalize(self.means[class_ids], dim=-1) * insides[:, None]).sum(-1)
                nearest = (similarities + 3 * (self.counts[class_ids] == 0)).argmax(1)  # an image seeds an empty one
                members = F.one_hot(class_ids * CLUSTERS + nearest, self.counts.numel())
                sums, added = (members.T.float() @ insides).view_as(self.means), members.sum(0).view_as(self.counts)
                self.counts += added
                self.means += (sums - added[..., None] * self.means) / self.counts.clamp(min=1)[..., None]
            return self._penalties(insides).gather(1, class_ids[:, None])[:, 0]

    def _penalties(self, insides: Tensor) -> Tensor:
        """The class's mean is a prototype too, as with few objects it is nearer to a new one than any of them is."""
        means, counts = self.means.float(), self.counts[..., None].float()
        whole = (counts * means).sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp(min=1)
        prototypes = F.normalize(torch.cat([whole, means], dim=1), dim=-1)
        distances = 1 - (insides[..., None, :, :] @ prototypes.transpose(1, 2)).amax(-1).transpose(-1, -2)
        spreads = (1 - whole[:, 0].norm(dim=-1)).clamp(min=MIN_SPREAD)
        return SLOPE * (distances / spreads - 1).clamp(min=0)


def _insides(maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """(B, N, width) unit vectors: the mean feature in each box, with an equal share for each map."""
    means = (
        cell_shares(boxes.float(), length(level, 2), length(level, 3)) @ level.float().flatten(2).transpose(1, 2)
        for level in maps
    )
    return F.normalize(torch.cat([F.normalize(mean, dim=-1) for mean in means], dim=-1), dim=-1)
