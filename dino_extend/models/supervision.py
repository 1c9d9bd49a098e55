"""Which of a detector's outputs the labels say anything about."""

import torch
from torch import Tensor

from dino_extend.core.batch import Targets
from dino_extend.core.boxes import box_ioa, iou

IGNORED_OVERLAP = 0.5


def known_background(boxes: Tensor, positive: Tensor, targets: Targets) -> Tensor:
    """(stages, B, Q, C): the unmatched (query, class) pairs that are known to be negatives."""
    known = targets.exhaustive[:, None] | positive.any(-1, keepdim=True)
    ignored = targets.ignored
    if ignored.class_ids.shape[1] == 0:
        return known
    pairs = boxes[:, :, :, None], ignored.boxes[:, None]
    # A crowd holds many objects, so anything inside it counts. An uncertain pseudo-label stands for one.
    overlap = torch.where(ignored.is_pseudo[:, None], iou(*pairs), box_ioa(*pairs))
    near = (overlap > IGNORED_OVERLAP) & ignored.present[:, None]  # (stages, B, Q, I)
    hits = torch.zeros_like(positive, dtype=boxes.dtype)
    return known & (hits.scatter_add(3, ignored.class_ids[:, None].expand_as(near), near.to(hits.dtype)) == 0)
