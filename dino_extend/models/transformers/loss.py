"""transformers' own loss, kept off what the labels do not cover, and the pairing of two models' queries."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from dino_extend.core.batch import Targets
from dino_extend.models.distillation import Response
from dino_extend.models.protocol import Losses
from dino_extend.models.supervision import known_background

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
        # RF-DETR's loss would wait for the other ranks, which may have only replay images.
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


def aligned(student: Response, teacher: Response) -> Response:
    """The student's queries in the order of the teacher's that they resemble most."""
    old = teacher.logits.shape[-1]
    ours, theirs = (torch.cat([each.boxes, each.logits[..., :old].sigmoid()], -1)[0] for each in (student, teacher))
    costs = torch.cdist(theirs, ours.detach(), p=1).nan_to_num().cpu()
    order = torch.stack([torch.from_numpy(linear_sum_assignment(cost)[1]) for cost in costs]).to(ours.device)[..., None]
    logits, boxes = (part.take_along_dim(order[None], dim=2) for part in student[:2])
    return Response(logits, boxes, student.features, cast(Tensor, student.queries).take_along_dim(order, dim=1))
