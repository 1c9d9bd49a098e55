"""Refits the box head's last layer by least squares: the new classes' boxes move, and no others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dino_extend.model.layers import inverse_sigmoid
from dino_extend.model.overlap import iou
from dino_extend.retention.refit.sightings import Sighting

NEAR_IOU = 0.3
NEW_SCORE_SHARE = 0.5  # of a query's best score; below it, the query is on an old object that overlaps a new one
RIDGE = 1.0  # in objects
EPSILON = 1e-3


class Equations(NamedTuple):
    """N inputs of the layer, and how much each of its four outputs should change."""

    inputs: Tensor  # (N, width + 1)
    changes: Tensor  # (N, 4) in logits
    weights: Tensor  # (N, 4)


def box_correction(sightings: Sequence[Sighting], rows: Sequence[int]) -> Tensor:
    """(4, width + 1) to add to the layer and its bias: as much of the fit as holds on pictures that it did not see."""
    pictures = [_equations(sighting, rows) for sighting in sightings]
    if min(sum(bool(picture.changes.any()) for picture in pictures[start::2]) for start in (0, 1)) == 0:
        return torch.zeros(4, sightings[0].box_inputs.shape[-1])
    halves = [_joined(pictures[start::2]) for start in (0, 1)]
    fits = [_solve(half) for half in halves]
    gain, size = torch.zeros(2, 4, dtype=torch.float64)
    for fit, unseen in zip(fits, reversed(halves), strict=True):
        predicted = unseen.inputs @ fit.T
        gain += (unseen.weights * predicted * unseen.changes).sum(0)
        size += (unseen.weights * predicted.square()).sum(0)
    return (fits[0] + fits[1]) / 2 * (gain / size).nan_to_num().clamp(0, 2)[:, None]


def _equations(sighting: Sighting, rows: Sequence[int]) -> Equations:
    """The layer also refines every reference box, which must stay, or the later decoder layers would see others."""
    labels, boxes, scores = sighting.labels, sighting.boxes, sighting.logits.sigmoid()
    objects = labels.where(torch.isin(labels.rows, torch.tensor(rows)) & ~labels.ignored)
    changes, weights = torch.zeros(len(sighting.box_inputs), len(boxes), 4), scores.amax(1)
    if len(objects.rows):
        overlap, nearest = iou(boxes[:, None], objects.boxes).max(1)
        wanted = inverse_sigmoid(objects.boxes[nearest], EPSILON) - inverse_sigmoid(boxes, EPSILON)
        is_new = scores[:, list(rows)].amax(1) > NEW_SCORE_SHARE * weights
        changes[-1] = wanted * (is_new & (overlap > NEAR_IOU))[:, None]
    # A logit's effect on its box, in units of the box's size.
    effect = boxes * (1 - boxes) / boxes[:, 2:].tile(2).clamp(min=EPSILON)
    weights = (weights[:, None] * effect).square().expand_as(changes)
    return Equations(*(part.flatten(0, 1).double() for part in (sighting.box_inputs, changes, weights)))


def _joined(pictures: Sequence[Equations]) -> Equations:
    return Equations(*map(torch.cat, zip(*pictures, strict=True)))


def _solve(equations: Equations) -> Tensor:
    inputs, moving = equations.inputs, equations.changes.any(1)
    solutions = []
    for changes, weights in zip(equations.changes.T, equations.weights.T, strict=True):
        weighted = inputs.T * weights
        ridge = RIDGE * (weights * inputs.square().sum(1))[moving].mean() + EPSILON**2
        solutions.append(torch.linalg.solve(weighted @ inputs + ridge * torch.eye(len(weighted)), weighted @ changes))
    return torch.stack(solutions)
