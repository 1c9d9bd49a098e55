"""transformers' own loss, kept off what the labels do not cover, and distillation from a teacher of the same family."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from dino_extend.core.batch import Targets
from dino_extend.core.boxes import iou
from dino_extend.models.protocol import Losses
from dino_extend.models.supervision import known_background

FEATURE_WEIGHT = 30.0
QUERY_WEIGHT = 30.0
BOX_WEIGHT = 10.0
NEW_OBJECT_IOU = 0.3
MIN_SIDE = 0.01
_IS_DISTRIBUTED = "transformers.loss.loss_lw_detr._is_torch_distributed_initialized"


def own_loss(run: Callable[..., Any], heads: Sequence[nn.Module], targets: Targets, softmax: bool) -> Losses:
    """`run` is the model's forward pass. Its loss takes no mask, so the class heads' gradients are masked instead."""
    objects, logits = targets.objects, []
    labels = [
        {"class_labels": objects.class_ids[image, :count], "boxes": objects.boxes[image, :count]}
        for image, count in enumerate(targets.counts)
    ]

    def keep(_head: nn.Module, _inputs: object, output: Tensor) -> None:
        if not output.isfinite().all():
            raise FloatingPointError
        logits.append(output)

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_hook(keep))
        # RF-DETR's loss would wait for the other ranks, which may have only replay images, or no head to tune.
        hooks.enter_context(patch(_IS_DISTRIBUTED, return_value=False, create=True))
        output = run(labels=labels)
    boxes, exhaustive = output.pred_boxes.detach(), targets.exhaustive[:, None]
    known = known_background(boxes[None], boxes.new_zeros(1, *boxes.shape[:2], exhaustive.shape[-1]).bool(), targets)[0]
    for scores in filter(lambda scores: scores.requires_grad, logits):  # (..., B, Q, C)
        unknown = ~(known if scores.shape[-2] == boxes.shape[1] else exhaustive)  # proposals have other boxes
        if softmax:
            likeliest = scores[..., :-1].argmax(-1, keepdim=True)
            unknown = unknown.expand(*likeliest.shape[:-1], -1).gather(-1, likeliest)
        scores.register_hook(partial(_without_negatives, unknown, softmax))
    terms = output.loss_dict
    matching = torch.stack([terms.get("loss_ce", terms.get("loss_vfl")), terms["loss_bbox"], terms["loss_giou"]])
    return Losses(output.loss, matching[None].detach())


def _without_negatives(unknown: Tensor, softmax: bool, gradient: Tensor) -> Tensor:
    """A negative is told by its gradient, which lowers its score or raises that of "no object"."""
    is_negative = gradient[..., -1:] < 0 if softmax else gradient > 0
    return gradient.masked_fill(unknown & is_negative, 0)


class Response(NamedTuple):
    """What distillation compares."""

    logits: Tensor  # (B, Q, C) log-odds
    boxes: Tensor  # (B, Q, 4)
    queries: Tensor  # (B, Q, width) the decoder's output
    memory: Tensor  # (B, N) the encoder's, flattened


def aligned(student: Response, teacher: Response, old_ids: Tensor) -> Response:
    """The student's queries in the order of the teacher's that they resemble most."""
    ours, theirs = (
        torch.cat([each.boxes, logits.sigmoid()], dim=-1).detach()
        for each, logits in ((student, student.logits[..., old_ids]), (teacher, teacher.logits[..., old_ids]))
    )
    costs = torch.cdist(theirs, ours, p=1).nan_to_num().cpu()
    order = torch.stack([torch.from_numpy(linear_sum_assignment(cost)[1]) for cost in costs]).to(ours.device)
    logits, boxes, queries = (part.take_along_dim(order[..., None], dim=1) for part in student[:3])
    return Response(logits, boxes, queries, student.memory)


def distillation_loss(
    student: Response, teacher: Response, targets: Targets, old_ids: Tensor, class_weight: float
) -> Tensor:
    """The queries are aligned. Those on new objects are left out, as are the features of an image that has one."""
    objects = targets.objects
    is_new = objects.present & ~torch.isin(objects.class_ids, old_ids)  # (B, T)
    overlaps = torch.maximum(
        *(iou(each.boxes.detach()[:, :, None], objects.boxes[:, None]) for each in (student, teacher))
    )
    held = ~((overlaps > NEW_OBJECT_IOU) & is_new[:, None]).any(-1)  # (B, Q)
    wanted = teacher.logits[..., old_ids]
    scores = wanted.sigmoid()
    divergence = F.binary_cross_entropy_with_logits(student.logits[..., old_ids], scores, reduction="none")
    divergence = (divergence - F.binary_cross_entropy_with_logits(wanted, scores, reduction="none")).sum(-1)
    negatives = (F.softplus(student.logits) * targets.exhaustive.index_fill(1, old_ids, False)[:, None]).sum(-1)
    confidence = scores.amax(-1) * held
    sides = teacher.boxes[..., 2:].tile(2).clamp(min=MIN_SIDE)
    box_errors = ((student.boxes - teacher.boxes).abs() / sides).mean(-1)
    count = confidence.sum().clamp(min=len(held))
    outputs = (class_weight * (divergence + negatives) * held + BOX_WEIGHT * box_errors * confidence).sum() / count
    queries = (_relative_error(student.queries, teacher.queries) * held).mean()
    memory = (_relative_error(student.memory, teacher.memory) * ~is_new.any(1)).mean()
    return outputs + QUERY_WEIGHT * queries + FEATURE_WEIGHT * memory


def _relative_error(student: Tensor, teacher: Tensor) -> Tensor:
    """The families' features differ in scale."""
    return (student - teacher).square().mean(-1) / teacher.square().mean()
