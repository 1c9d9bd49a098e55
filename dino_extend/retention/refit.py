"""A final regression that fits the output layers to the new classes.

Gradient steps leave those layers far from their optimum after a short run.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert

from dino_extend.core.batch import Labels
from dino_extend.core.boxes import box_ioa, iou
from dino_extend.core.devices import map_across_ranks
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import with_progress
from dino_extend.data.dataset import Supervision
from dino_extend.data.images import UnreadableImageError, open_image
from dino_extend.models.layers import evaluating, inverse_sigmoid
from dino_extend.models.protocol import Network, OutputLayers

MAX_IMAGES = 256
BEST_QUERIES = 50  # per image: the top queries by new-class score, plus the top by any score

MATCH_IOU = 0.5
MIN_OBJECTS = 5
SCORE_RIDGE = 50.0  # holds the weights near the trained ones
FREE_RIDGE = 0.3  # for the offset and the scale, which the focal loss leaves far from a probability's
NEWTON_STEPS = 12
STEP_SHARE = 0.6  # a full Newton step overshoots this far from the optimum

NEAR_IOU = 0.3
NEW_SCORE_SHARE = 0.5  # of a query's best score; below it, the query is on an old object that overlaps a new one
BOX_RIDGE = 1.0  # in objects
EPSILON = 1e-3


class QueryFeatures(NamedTuple):
    """K queries of one image. Each layer's input has a last column of ones, for the bias."""

    logits: Tensor  # (K, C)
    boxes: Tensor  # (K, 4) centre x, centre y, width, height in 0..1
    class_inputs: Tensor  # (K, width + 1)
    box_inputs: Tensor  # (layers, K, width + 1): for each reference box that is refined, then for the final box
    labels: Labels  # with boxes as above
    exhaustive: Tensor  # (C,) whether unlabelled regions are background


def choose_images(supervision: Supervision, class_ids: Sequence[int]) -> list[int]:
    """Images that are labelled for any of the classes, picked round-robin so that rare classes get their share."""
    images = supervision.images
    order = np.random.default_rng(0).permutation(np.flatnonzero(supervision.exhaustive[:, list(class_ids)].any(1)))
    owners = images.owners()
    turns = np.full(len(order), len(order))
    for class_id in class_ids:
        showing = np.isin(order, owners[(images.class_ids == class_id) & ~supervision.ignored])
        turns[showing] = np.minimum(turns[showing], np.arange(showing.sum()))
    return order[turns.argsort(kind="stable")][:MAX_IMAGES].tolist()


@torch.no_grad()
def query_features(
    detector: Network,
    supervision: Supervision,
    index: int,
    preprocessing: Preprocessing,
    class_ids: Sequence[int],
) -> QueryFeatures:
    """`detector` must be in evaluation mode."""
    image = open_image(supervision.images.path(index), preprocessing.deep_pixels)
    pixels = preprocessing(image).to(detector.output_layers().classes.weight.device)
    logits, boxes, class_inputs, box_inputs = detector.head_features(pixels)
    rankings = torch.stack([logits[:, list(class_ids)].amax(1), logits.amax(1)])
    kept = rankings.topk(min(BEST_QUERIES, len(logits))).indices.unique()
    with_ones = F.pad(torch.cat([box_inputs, class_inputs[None]])[:, kept], (0, 1), value=1)
    labels = supervision.labels(index)
    true_boxes = box_convert(labels.boxes / torch.tensor(image.size).tile(2), "xyxy", "cxcywh")
    exhaustive = torch.tensor(supervision.exhaustive[index])
    return QueryFeatures(
        logits[kept], boxes[kept], with_ones[-1], with_ones[:-1], labels._replace(boxes=true_boxes), exhaustive
    )


def score_correction(features: Sequence[QueryFeatures], class_id: int) -> Tensor:
    """(width + 1,) to add to the class's weights and bias. Its objects keep their mean logit, and so their scores."""
    examples = (_examples(queries, class_id) for queries in features)
    inputs, logits, wanted = (torch.cat(column).double() for column in zip(*examples, strict=True))
    is_best = wanted > 0
    if is_best.sum() < MIN_OBJECTS:
        return inputs.new_zeros(inputs.shape[1])
    fitted = _logistic_regression(torch.cat([inputs, logits[:, None]], dim=1), logits, wanted)
    correction = fitted[:-1] / (1 + fitted[-1]).clamp(min=1)
    correction[-1] -= (inputs[is_best] @ correction).mean()
    return correction


def _examples(queries: QueryFeatures, class_id: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, logits and whether it is the best query on an object, for the queries whose target is known."""
    labels, logits = queries.labels.where(queries.labels.class_ids == class_id), queries.logits[:, class_id]
    pairs = queries.boxes[:, None], labels.boxes
    overlaps = iou(*pairs) * ~labels.ignored  # (K, objects)
    on_object = overlaps > MATCH_IOU
    best = torch.where(on_object, logits[:, None], -torch.inf).argmax(0)[on_object.any(0)]
    wanted = torch.zeros(len(logits), dtype=torch.bool).index_fill(0, best, True)
    in_crowd = ((box_ioa(*pairs) > MATCH_IOU) & labels.ignored).any(1)
    known = wanted | (queries.exhaustive[class_id] & ~in_crowd)
    return queries.class_inputs[known], logits[known], wanted[known]


def _logistic_regression(inputs: Tensor, offsets: Tensor, wanted: Tensor) -> Tensor:
    """The last two columns of `inputs` are barely regularised."""
    ridge = torch.full_like(inputs[0], SCORE_RIDGE)
    ridge[-2:] = FREE_RIDGE
    weights = torch.zeros_like(ridge)
    for _ in range(NEWTON_STEPS):
        score = (offsets + inputs @ weights).sigmoid()
        curvature = (inputs.T * (score * (1 - score))) @ inputs + ridge.diag()
        weights -= STEP_SHARE * torch.linalg.solve(curvature, inputs.T @ (score - wanted) + ridge * weights)
    return weights


class Equations(NamedTuple):
    """N inputs of the layer, and how much each of its four outputs should change."""

    inputs: Tensor  # (N, width + 1)
    changes: Tensor  # (N, 4) in logits
    weights: Tensor  # (N, 4)


def box_correction(features: Sequence[QueryFeatures], class_ids: Sequence[int]) -> Tensor:
    """(4, width + 1) to add to the layer's weights and bias. The fit is scaled by two-fold cross-validation."""
    images = [_equations(queries, class_ids) for queries in features]
    if min(sum(bool(image.changes.any()) for image in images[start::2]) for start in (0, 1)) == 0:
        return torch.zeros(4, features[0].box_inputs.shape[-1])
    halves = [_joined(images[start::2]) for start in (0, 1)]
    fits = [_solve(half) for half in halves]
    gain, size = torch.zeros(2, 4, dtype=torch.float64)
    for fit, unseen in zip(fits, reversed(halves), strict=True):
        predicted = unseen.inputs @ fit.T
        gain += (unseen.weights * predicted * unseen.changes).sum(0)
        size += (unseen.weights * predicted.square()).sum(0)
    return (fits[0] + fits[1]) / 2 * (gain / size).nan_to_num().clamp(0, 2)[:, None]


def _equations(queries: QueryFeatures, class_ids: Sequence[int]) -> Equations:
    """The layer also refines the reference boxes. Those must not move, as later decoder layers depend on them."""
    labels, boxes, scores = queries.labels, queries.boxes, queries.logits.sigmoid()
    objects = labels.where(torch.isin(labels.class_ids, torch.tensor(class_ids)) & ~labels.ignored)
    changes, weights = torch.zeros(len(queries.box_inputs), len(boxes), 4), scores.amax(1)
    if len(objects.class_ids):
        overlap, nearest = iou(boxes[:, None], objects.boxes).max(1)
        wanted = inverse_sigmoid(objects.boxes[nearest], EPSILON) - inverse_sigmoid(boxes, EPSILON)
        is_new = scores[:, list(class_ids)].amax(1) > NEW_SCORE_SHARE * weights
        changes[-1] = wanted * (is_new & (overlap > NEAR_IOU))[:, None]
    # A logit's effect on its box, in units of the box's size.
    effect = boxes * (1 - boxes) / boxes[:, 2:].tile(2).clamp(min=EPSILON)
    weights = (weights[:, None] * effect).square().expand_as(changes)
    return Equations(*(part.flatten(0, 1).double() for part in (queries.box_inputs, changes, weights)))


def _joined(images: Sequence[Equations]) -> Equations:
    return Equations(*map(torch.cat, zip(*images, strict=True)))


def _solve(equations: Equations) -> Tensor:
    inputs, moving = equations.inputs, equations.changes.any(1)
    solutions = []
    for changes, weights in zip(equations.changes.T, equations.weights.T, strict=True):
        weighted = inputs.T * weights
        ridge = BOX_RIDGE * (weights * inputs.square().sum(1))[moving].mean() + EPSILON**2
        solutions.append(torch.linalg.solve(weighted @ inputs + ridge * torch.eye(len(weighted)), weighted @ changes))
    return torch.stack(solutions)


def refit(
    detector: Network,
    supervision: Supervision,
    preprocessing: Preprocessing,
    class_ids: Sequence[int],
) -> None:
    """Correct the scores and the boxes of these classes. All ranks must call this together."""

    def extract(images: Sequence[int]) -> list[QueryFeatures | None]:
        features: list[QueryFeatures | None] = [None] * len(images)
        for place, index in enumerate(with_progress(images, "Refitting the new classes")):
            with suppress(UnreadableImageError):  # training has already reported an unreadable image
                features[place] = query_features(detector, supervision, index, preprocessing, class_ids)
        return features

    with evaluating(detector):
        features = map_across_ranks(extract, choose_images(supervision, class_ids))
    # Weights that have diverged are reported when they are next used.
    if usable := [one for one in features if one and one.logits.isfinite().all() and one.boxes.isfinite().all()]:
        correct_layers(detector.output_layers(), usable, class_ids)


@torch.no_grad()
def correct_layers(layers: OutputLayers, features: Sequence[QueryFeatures], class_ids: Sequence[int]) -> None:
    """A frozen layer stays as it is."""
    class_layer, box_layer = layers.classes, layers.boxes
    if class_layer.weight.requires_grad:
        for class_id in class_ids:
            correction = score_correction(features, class_id).to(class_layer.weight)
            class_layer.weight[class_id] += correction[:-1]
            class_layer.bias[class_id] += correction[-1]
    if box_layer and box_layer.weight.requires_grad:
        correction = box_correction(features, class_ids).to(box_layer.weight)
        box_layer.weight.add_(correction[:, :-1])
        box_layer.bias.add_(correction[:, -1])
