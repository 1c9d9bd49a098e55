"""Knowledge distillation from the teacher: its encoder features, and its predictions for the same proposals."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from dino_extend.core.batch import PaddedBoxes
from dino_extend.core.boxes import iou
from dino_extend.models.dino.decoder import QueryHead, Stages
from dino_extend.models.dino.encoder import Memory

FEATURE_WEIGHT = float(os.environ.get("FW", 10))
CLASS_WEIGHT = float(os.environ.get("CW", 2))
BOX_WEIGHT = float(os.environ.get("BW", 5))
BOX_BETA = float(os.environ.get("BB", 0))
NEW_OBJECT_IOU = 0.3


def feature_loss(student: Memory, teacher: Memory, new_objects: PaddedBoxes) -> Tensor:
    """The mean squared difference of the tokens, but for those on new objects, which must be free to change."""
    corners = box_convert(new_objects.boxes, "cxcywh", "xyxy")[:, None]  # (B, 1, T, 4)
    centres = teacher.grid.centres[:, :, None]  # (B, S, 1, 2)
    inside = ((centres >= corners[..., :2]) & (centres <= corners[..., 2:])).all(-1) & new_objects.present[:, None]
    held = ~inside.any(-1)  # (B, S)
    if teacher.grid.padding is not None:
        held &= ~teacher.grid.padding
    errors = (student.tokens.float() - teacher.tokens.float()).square().mean(-1)
    return FEATURE_WEIGHT * (errors * held).sum() / held.sum().clamp(min=1)


def query_loss(student: Stages, teacher: Stages, new_objects: PaddedBoxes) -> Tensor:
    """For aligned queries and the same classes. Queries on new objects are left out, as the teacher misreads those."""
    overlaps = iou(teacher.boxes[:, :, :, None], new_objects.boxes[:, None])  # (stages, B, Q, T)
    held = ~((overlaps > NEW_OBJECT_IOU) & new_objects.present[:, None]).any(-1)
    scores = teacher.logits.sigmoid()
    divergence = F.binary_cross_entropy_with_logits(student.logits, scores, reduction="none")
    divergence = divergence - F.binary_cross_entropy_with_logits(teacher.logits, scores, reduction="none")
    confidence = scores.amax(-1).square() * held  # the boxes of background queries mean nothing
    sides = teacher.boxes[..., 2:].tile(2).clamp(min=0.01)
    offsets = (student.boxes - teacher.boxes) / sides
    box_errors = F.smooth_l1_loss(offsets, torch.zeros_like(offsets), reduction="none", beta=BOX_BETA).mean(-1)
    total = CLASS_WEIGHT * (divergence.sum(-1) * held).sum() + BOX_WEIGHT * (box_errors * confidence).sum()
    return total / confidence[-1].sum().clamp(min=len(held[-1]))


def distillation_loss(
    head: QueryHead, memory: Memory, teacher: QueryHead, teacher_memory: Memory, old_ids: list[int], new: PaddedBoxes
) -> Tensor:
    """A two-stage student picks other proposals than its teacher, so it decodes the teacher's as well."""
    with torch.no_grad():
        chosen = teacher.proposals.choose(teacher_memory, head.query_embedding.num_embeddings)
        wanted = teacher(teacher_memory, chosen=chosen).matching
    logits, boxes = head(memory, chosen=chosen).matching
    return feature_loss(memory, teacher_memory, new) + query_loss(Stages(logits[..., old_ids], boxes), wanted, new)
