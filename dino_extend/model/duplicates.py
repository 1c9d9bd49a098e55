"""Duplicate suppression inside the model, for exact mode's branches."""

from torch import Tensor

from dino_extend.model.overlap import iou

DUPLICATE_IOU = 0.6
PENALTY = 5.0  # logits; a duplicate is pushed far down the ranking, and stays finite


def lower_duplicates(logits: Tensor, boxes: Tensor) -> Tensor:
    """Lowers the logits (B, Q, C) of a query whose box (B, Q, 4) a better query of that class also has.

    DINO learns to do this itself, but only in far more steps than a branch gets.
    """
    same_box = iou(boxes[:, :, None], boxes[:, None]) > DUPLICATE_IOU  # (B, Q, Q)
    beaten = logits[:, :, None] < logits[:, None]  # (B, Q, Q, C)
    return logits - PENALTY * (same_box[..., None] & beaten).any(2)
