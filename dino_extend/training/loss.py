"""DINO's loss: focal, L1 and GIoU terms on the proposals, every decoder layer and the denoising queries."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dino_extend.data.batch import PaddedBoxes, Targets
from dino_extend.model.head import HeadOutput, Stages
from dino_extend.model.overlap import generalized_iou, iou, share_inside
from dino_extend.training.matcher import UNMATCHED, TermWeights, match

IGNORED_OVERLAP = 0.5


class Losses(NamedTuple):
    total: Tensor
    matching: Tensor  # (stages, 3) unweighted class, L1 and GIoU terms; the proposals come first
    denoising: Tensor | None  # (layers, 3)


@dataclass(frozen=True)
class DinoLoss:
    weights: TermWeights = field(default_factory=TermWeights)
    focal_alpha: float = 0.25
    proposal_weight: float = 1.0
    proposal_box_loss: bool = True
    every_layer: bool = True
    # These two have an entry for each row, or none.
    score_by_overlap: tuple[bool, ...] = ()  # a matched query is taught its IoU as its score, rather than 1
    emphasis: tuple[float, ...] = ()  # how much the class counts in every term

    def __call__(self, output: HeadOutput, targets: Targets) -> Losses:
        count = _objects_per_rank(targets)
        queries = match(output.matching, targets, self.weights)
        matching = self._terms(output.matching, queries, targets.objects, targets) / count
        total = self._weigh(matching[1:]) + self._weigh(matching[:1], self.proposal_box_loss) * self.proposal_weight
        if output.denoising is None:
            return Losses(total, matching, None)
        queries, objects, groups = _denoising_matches(output.denoising, targets.objects)
        denoising = self._terms(output.denoising, queries, objects, targets) / (count * groups)
        return Losses(total + self._weigh(denoising), matching, denoising)

    def _weigh(self, terms: Tensor, with_boxes: bool = True) -> Tensor:
        classes, l1, giou = terms.sum(0) if self.every_layer else terms[-1]
        return self.weights.classes * classes + with_boxes * (self.weights.l1 * l1 + self.weights.giou * giou)

    def _terms(self, predictions: Stages, queries: Tensor, objects: PaddedBoxes, targets: Targets) -> Tensor:
        """(stages, 3) sums, given the query (stages, B, T) of each object."""
        matched = queries != UNMATCHED
        boxes = predictions.boxes.take_along_dim(queries.clamp(min=0)[..., None], dim=2)
        emphasis = _by_row(self.emphasis, 1.0, predictions.logits)
        counted = matched * emphasis[objects.rows]
        l1 = (boxes - objects.boxes).abs().sum(-1) * counted
        giou = (1 - generalized_iou(boxes, objects.boxes)) * counted
        with torch.no_grad():
            by_overlap = _by_row(self.score_by_overlap, False, predictions.logits)[objects.rows]
            scores = torch.where(by_overlap, iou(boxes, objects.boxes), 1.0)
            wanted, positive = _class_targets(predictions.logits, queries, objects.rows, scores)
            judged = positive | _known_background(predictions.boxes, positive, targets)
        classes = self._focal(predictions.logits, wanted, positive) * judged * emphasis
        return torch.stack([term.flatten(1).sum(1) for term in (classes, l1, giou)], dim=1)

    def _focal(self, logits: Tensor, wanted: Tensor, positive: Tensor) -> Tensor:
        """The focal loss, in the form that also takes scores between 0 and 1 (Li et al., 2020)."""
        balance = torch.where(positive, self.focal_alpha, 1 - self.focal_alpha)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return balance * (wanted - logits.sigmoid()).square() * cross_entropy


def _by_row(values: tuple[float, ...], default: float, logits: Tensor) -> Tensor:
    return torch.tensor(values or [default] * logits.shape[-1]).to(logits.device, non_blocking=True)


def _class_targets(logits: Tensor, queries: Tensor, rows: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The score that each query should give each class, and where that is an object's; both shaped as `logits`."""
    stages, batch, count, classes = logits.shape
    spare = count * classes  # unmatched objects land here, and are cut off
    cells = torch.where(queries == UNMATCHED, spare, queries * classes + rows)
    wanted = (
        logits.new_full((stages, batch, spare + 1), -1).scatter(2, cells, scores)[..., :spare].reshape(logits.shape)
    )
    return wanted.clamp(min=0), wanted >= 0


def _known_background(boxes: Tensor, positive: Tensor, targets: Targets) -> Tensor:
    """(stages, B, Q, C): where a query that is not matched to a class is known not to be one."""
    known = targets.exhaustive[:, None] | positive.any(-1, keepdim=True)
    ignored = targets.ignored
    if ignored.rows.shape[1] == 0:
        return known
    pairs = boxes[:, :, :, None], ignored.boxes[:, None]
    # A crowd holds many objects, so anything inside it counts. A doubtful box stands for one.
    overlap = torch.where(ignored.real[:, None], share_inside(*pairs), iou(*pairs))
    near = (overlap > IGNORED_OVERLAP) & ignored.present[:, None]  # (stages, B, Q, I)
    hits = torch.zeros_like(positive, dtype=boxes.dtype)
    return known & (hits.scatter_add(3, ignored.rows[:, None].expand_as(near), near.to(hits.dtype)) == 0)


def _denoising_matches(predictions: Stages, objects: PaddedBoxes) -> tuple[Tensor, PaddedBoxes, int]:
    """Each group's positives answer for the objects that they were made from."""
    layers, _, count, _ = predictions.logits.shape
    most_objects = objects.rows.shape[1]
    positives = torch.arange(count, device=objects.rows.device).view(-1, 2, most_objects)[:, 0]  # (groups, T)
    repeated = PaddedBoxes(*(torch.cat([column] * len(positives), dim=1) for column in objects))
    queries = torch.where(repeated.present, positives.flatten(), UNMATCHED)
    return queries.expand(layers, -1, -1), repeated, len(positives)


def _objects_per_rank(targets: Targets) -> Tensor:
    """The mean over ranks, so that their averaged gradients are those of the joined batch."""
    count, ranks = targets.objects.present.sum().float(), 1
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(count)
        ranks = dist.get_world_size()
    return count.clamp(min=1) / ranks
