"""What the labels say about a detector's outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import Targets
from dino_extend.core.boxes import box_ioa, iou

IGNORED_OVERLAP = 0.5
MIN_IOU, FULL_IOU = 0.4, 0.95  # a box's target score rises from 0 to 1 between these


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


def score_targets(boxes: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """For one image's (N, 4) boxes: target scores (N, C), whether the labels determine each, and nearest objects."""
    objects, class_ids = (column[0, : targets.counts[0]] for column in targets.objects[:2])
    overlaps = iou(boxes[:, None], objects)
    by_class = overlaps[..., None] * F.one_hot(class_ids, targets.exhaustive.shape[1])
    highest = F.pad(by_class, (0, 0, 0, 1)).amax(1)  # padded, as there may be no object
    wanted = ((highest - MIN_IOU) / (FULL_IOU - MIN_IOU)).clamp(0, 1)
    known = (wanted > 0) | known_background(boxes[None, None], (wanted > 0)[None, None], targets)[0, 0]
    return wanted, known, objects[overlaps.argmax(1)] if len(objects) else boxes
