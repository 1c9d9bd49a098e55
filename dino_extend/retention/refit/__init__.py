"""A last, exact fit of the output layers to the new classes.

Gradient steps leave those layers far from their best after a short run.
"""

from collections.abc import Sequence
from typing import cast

import torch

from dino_extend.model.head import QueryHead
from dino_extend.retention.refit.boxes import box_correction
from dino_extend.retention.refit.scores import row_correction
from dino_extend.retention.refit.sightings import Sighting, choose_pictures, sight

__all__ = ["Sighting", "choose_pictures", "refit", "sight"]


@torch.no_grad()
def refit(head: QueryHead, sightings: Sequence[Sighting], rows: Sequence[int]) -> None:
    """Correct the scores and the boxes that `head` gives the classes `rows`. A frozen layer stays as it is."""
    class_layer, box_layer = head.class_head, cast(torch.nn.Linear, head.decoder.box_head.layers[-1])
    if class_layer.weight.requires_grad:
        for row in rows:
            correction = row_correction(sightings, row).to(class_layer.weight)
            class_layer.weight[row] += correction[:-1]
            class_layer.bias[row] += correction[-1]
    if box_layer.weight.requires_grad:
        correction = box_correction(sightings, rows).to(box_layer.weight)
        box_layer.weight.add_(correction[:, :-1])
        box_layer.bias.add_(correction[:, -1])
