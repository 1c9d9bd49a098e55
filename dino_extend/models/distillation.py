"""The one distillation loss, which holds a student to its teacher where the labels say nothing."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import iou
from dino_extend.models.defaults import DistillationWeights
from dino_extend.models.protocol import Distillation

NEW_OBJECT_IOU = 0.3
MIN_SIDE = 0.01


class Response(NamedTuple):
    """What is compared. The student's queries are in the order of the teacher's."""

    logits: Tensor  # (stages, B, Q, C) log-odds; the teacher's classes come first
    boxes: Tensor  # (stages, B, Q, 4)
    features: Tensor  # (B, N) the encoder's output, flattened
    queries: Tensor | None = None  # (B, Q, width) the decoder's output


def distillation_loss(
    student: Response, teacher: Response, batch: Batch, distillation: Distillation, weights: DistillationWeights
) -> Tensor:
    """Queries on labelled objects are left out, as are labelled classes: a label is better than any teacher."""
    old, objects = teacher.logits.shape[-1], batch.targets.objects
    open_classes = [distillation.classes.get(path, torch.zeros(old, dtype=torch.bool)) for path in batch.paths]
    is_open = torch.stack(open_classes).to(objects.present.device, non_blocking=True)  # (B, old)
    is_labelled = objects.present & ~objects.is_pseudo  # (B, T)
    overlaps = torch.maximum(
        *(iou(each.boxes.detach()[..., None, :], objects.boxes[:, None]) for each in (student, teacher))
    )  # (stages, B, Q, T)
    followed = ~((overlaps > NEW_OBJECT_IOU) & is_labelled[:, None]).any(-1) & is_open.any(1, keepdim=True)

    scores = teacher.logits.sigmoid()
    entropies = (
        F.binary_cross_entropy_with_logits(each.logits[..., :old], scores, reduction="none")
        for each in (student, teacher)
    )
    divergence = (torch.sub(*entropies) * is_open[:, None]).sum(-1)
    negatives = (F.softplus(student.logits[..., old:]) * batch.targets.exhaustive[:, None, old:]).sum(-1)
    confidence = (scores * is_open[:, None]).amax(-1).square() * followed
    box_errors = ((student.boxes - teacher.boxes).abs() / teacher.boxes[..., 2:].tile(2).clamp(min=MIN_SIDE)).mean(-1)
    by_query = (weights.scores * divergence + weights.negatives * negatives) * followed
    loss = (by_query + weights.boxes * box_errors * confidence).sum() / confidence[-1].sum().clamp(min=len(is_open))

    # Attention spreads an object's features over its whole image, so those of a labelled image must be free to change.
    is_unlabelled = is_open.any(1) & ~is_labelled.any(1)
    loss = loss + weights.features * (_relative_error(student.features, teacher.features) * is_unlabelled).mean()
    if student.queries is not None and teacher.queries is not None:
        loss = loss + weights.queries * (_relative_error(student.queries, teacher.queries) * followed[-1]).mean()
    return distillation.weight * loss


def _relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """The families' features differ in scale."""
    return (student.float() - teacher.float()).square().mean(-1) / teacher.float().square().mean()
