"""Hungarian matching of predictions to objects, for all stages at once."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dino_extend.data.batch import Targets
from dino_extend.model.head import Stages
from dino_extend.model.overlap import generalized_iou

UNMATCHED = -1
ALPHA, GAMMA = 0.25, 2  # of the focal cost, whatever the loss uses


class TermWeights(NamedTuple):
    classes: float = 2.0
    l1: float = 5.0
    giou: float = 2.0


class NonFinitePredictionsError(ArithmeticError):
    pass


@torch.no_grad()
def match(predictions: Stages, targets: Targets, weights: TermWeights) -> Tensor:
    """(stages, B, T): the query of each object, or UNMATCHED for padding and objects that outnumber the queries."""
    cost = _cost(predictions, targets, weights)
    # A last column shows NaNs even where there are no objects. This is the step's one copy to the host.
    probe = (predictions.logits.sum(-1) + predictions.boxes.sum(-1))[..., None]
    costs = torch.cat([cost, probe], dim=-1).cpu().numpy()
    if not np.isfinite(costs).all():
        raise NonFinitePredictionsError
    stages, batch, _, most_objects = cost.shape
    queries = np.full((stages, batch, most_objects), UNMATCHED)
    for stage, picture in np.ndindex(stages, batch):
        chosen, objects = linear_sum_assignment(costs[stage, picture, :, : targets.counts[picture]])
        queries[stage, picture, objects] = chosen
    return torch.from_numpy(queries).to(cost.device, non_blocking=True)


def _cost(predictions: Stages, targets: Targets, weights: TermWeights) -> Tensor:
    """(stages, B, Q, T)"""
    score = predictions.logits.take_along_dim(targets.objects.rows[None, :, None], dim=-1).sigmoid()
    as_object = -ALPHA * (1 - score) ** GAMMA * (score + 1e-8).log()
    as_background = -(1 - ALPHA) * score**GAMMA * (1 - score + 1e-8).log()
    predicted, true = predictions.boxes[:, :, :, None], targets.objects.boxes[None, :, None]
    l1 = (predicted - true).abs().sum(-1)
    return (
        weights.classes * (as_object - as_background)
        + weights.l1 * l1
        - weights.giou * generalized_iou(predicted, true)
    )
