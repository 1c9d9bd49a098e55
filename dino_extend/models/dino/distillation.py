"""Knowledge distillation from the teacher: its predictions for the same proposals, and its encoder features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import PaddedBoxes
from dino_extend.core.boxes import iou
from dino_extend.models.dino.decoder import QueryHead, Stages
from dino_extend.models.dino.encoder import Memory

FEATURE_WEIGHT = 100.0
BOX_WEIGHT = 30.0  # of the error in units of the box's own size
NEW_OBJECT_IOU = 0.3
OLD_OBJECT_IOU = 0.5
MIN_SIDE = 0.01


def feature_loss(student: Memory, teacher: Memory, images: Tensor) -> Tensor:
    """The mean squared difference of the tokens, in the `images` (B,) that are marked."""
    errors = (student.tokens.float() - teacher.tokens.float()).square().mean(-1)  # (B, S)
    valid = torch.ones_like(errors) if teacher.grid.padding is None else ~teacher.grid.padding
    return (errors * valid * images[:, None]).sum() / valid.sum()


def query_losses(
    student: Stages, teacher: Stages, objects: PaddedBoxes, is_new: Tensor, images: Tensor
) -> tuple[Tensor, Tensor]:
    """The old classes' KL divergence and box error. Queries on new objects are left out: the teacher misreads those."""
    overlaps = iou(teacher.boxes[:, :, :, None], objects.boxes[:, None])  # (stages, B, Q, T)
    held = ~((overlaps > NEW_OBJECT_IOU) & is_new[:, None]).any(-1) & images[:, None]
    on_old_object = ((overlaps > OLD_OBJECT_IOU) & (objects.present & ~is_new)[:, None]).any(-1)
    scores = teacher.logits.sigmoid()
    divergence = F.binary_cross_entropy_with_logits(student.logits, scores, reduction="none")
    divergence = divergence - F.binary_cross_entropy_with_logits(teacher.logits, scores, reduction="none")
    confidence = scores.amax(-1).square() * (held & on_old_object)
    sides = teacher.boxes[..., 2:].tile(2).clamp(min=MIN_SIDE)
    box_errors = ((student.boxes - teacher.boxes).abs() / sides).mean(-1)
    count = confidence[-1].sum().clamp(min=len(images))
    return (divergence.sum(-1) * held).sum() / count, (box_errors * confidence).sum() / count


def distillation_loss(
    head: QueryHead,
    memory: Memory,
    teacher: QueryHead,
    teacher_memory: Memory,
    objects: PaddedBoxes,
    old_ids: Tensor,
    images: Tensor,  # (B,) bool: those that count
    class_weight: float,
) -> Tensor:
    """A two-stage student picks other proposals than its teacher, so it decodes the teacher's as well."""
    is_new = objects.present & (objects.class_ids[..., None] != old_ids).all(-1)  # (B, T)
    with torch.no_grad():
        chosen = teacher.proposals.choose(teacher_memory, head.query_embedding.num_embeddings)
        wanted = teacher(teacher_memory, chosen=chosen).matching
    logits, boxes = head(memory, chosen=chosen).matching
    class_term, box_term = query_losses(Stages(logits[..., old_ids], boxes), wanted, objects, is_new, images)
    # Attention spreads a new object's features over its whole image, so those of such an image must be free to change.
    feature_term = feature_loss(memory, teacher_memory, images & ~is_new.any(1))
    return class_weight * class_term + BOX_WEIGHT * box_term + FEATURE_WEIGHT * feature_term
