"""Refits a class's row by logistic regression, so that it ranks one query an object above all others."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dino_extend.model.overlap import iou, share_inside
from dino_extend.retention.refit.sightings import Sighting

FOUND_IOU = 0.5
FEWEST_OBJECTS = 5
RIDGE = 50.0  # holds the row near the trained one
FREE_RIDGE = 0.3  # for the offset and the scale, which the focal loss leaves far from a probability's
NEWTON_STEPS = 12
STEP_SHARE = 0.6  # a full step overshoots from so far


def row_correction(sightings: Sequence[Sighting], row: int) -> Tensor:
    """(width + 1,) to add to the row and its bias. The class's objects keep their mean logit, and so their scores."""
    examples = (_examples(sighting, row) for sighting in sightings)
    inputs, logits, wanted = (torch.cat(column).double() for column in zip(*examples, strict=True))
    if wanted.sum() < FEWEST_OBJECTS:
        return inputs.new_zeros(inputs.shape[1])
    fitted = _logistic_regression(torch.cat([inputs, logits[:, None]], dim=1), logits, wanted)
    correction = fitted[:-1] / (1 + fitted[-1]).clamp(min=1)
    correction[-1] -= (inputs[wanted == 1] @ correction).mean()
    return correction


def _examples(sighting: Sighting, row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, logits, and whether each is the best query on an object, for the queries of which that is known."""
    labels, logits = sighting.labels.where(sighting.labels.rows == row), sighting.logits[:, row]
    pairs = sighting.boxes[:, None], labels.boxes
    on_object = (iou(*pairs) > FOUND_IOU) & ~labels.ignored  # (K, objects)
    best = torch.where(on_object, logits[:, None], -torch.inf).argmax(0)[on_object.any(0)]
    wanted = torch.zeros(len(logits), dtype=torch.bool).index_fill(0, best, True)
    in_crowd = ((share_inside(*pairs) > FOUND_IOU) & labels.ignored).any(1)
    known = wanted | (sighting.exhaustive[row] & ~in_crowd)
    return sighting.class_inputs[known], logits[known], wanted[known]


def _logistic_regression(inputs: Tensor, offsets: Tensor, wanted: Tensor) -> Tensor:
    """The last two columns of `inputs` are all but free."""
    ridge = torch.full_like(inputs[0], RIDGE)
    ridge[-2:] = FREE_RIDGE
    weights = torch.zeros_like(ridge)
    for _ in range(NEWTON_STEPS):
        score = (offsets + inputs @ weights).sigmoid()
        curvature = (inputs.T * (score * (1 - score))) @ inputs + ridge.diag()
        weights -= STEP_SHARE * torch.linalg.solve(curvature, inputs.T @ (score - wanted) + ridge * weights)
    return weights
