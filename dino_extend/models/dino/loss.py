"""DINO's loss: focal, L1 and GIoU terms on the proposals, every decoder layer and the denoising queries."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dino_extend.core.batch import PaddedBoxes, Targets
from dino_extend.core.boxes import generalized_iou, iou
from dino_extend.models.dino.decoder import Denoising, HeadOutput, QueryHead, Stages
from dino_extend.models.dino.encoder import Memory
from dino_extend.models.protocol import Losses, LossOptions
from dino_extend.models.supervision import known_background
from dino_extend.spec import ModelSpec

UNMATCHED = -1
SAME_BOX = 1e-5  # the most by which two copies of a box differ after augmentation
ALPHA, GAMMA = 0.25, 2  # of the focal cost, whatever the loss uses


class TermWeights(NamedTuple):
    classes: float = 2.0
    l1: float = 5.0
    giou: float = 2.0


@torch.no_grad()
def match(predictions: Stages, targets: Targets, weights: TermWeights, twins: Tensor | None = None) -> Tensor:
    """(stages, B, T): the query of each object, or UNMATCHED for padding and objects that outnumber the queries.

    Of `twins` (B, T, T), only the first gets a query, by their mean cost.
    """
    cost, wanted = _cost(predictions, targets, weights), [np.arange(count) for count in targets.counts]
    if twins is not None:
        cost = cost.double() @ (twins / twins.sum(1, keepdim=True)).double()  # which autocast leaves alone
        is_first = ~twins.tril(-1).any(-1).cpu().numpy()
        wanted = [objects[is_first[image, objects]] for image, objects in enumerate(wanted)]
    # A last column shows NaNs even where there are no objects. Without twins, this is the step's one copy to the host.
    probe = (predictions.logits.sum(-1) + predictions.boxes.sum(-1))[..., None]
    costs = torch.cat([cost, probe], dim=-1).cpu().numpy()
    if not np.isfinite(costs).all():
        raise FloatingPointError
    stages, batch, _, max_objects = cost.shape
    queries = np.full((stages, batch, max_objects), UNMATCHED)
    for stage, image in np.ndindex(stages, batch):
        chosen, objects = linear_sum_assignment(costs[stage, image][:, wanted[image]])
        queries[stage, image, wanted[image][objects]] = chosen
    return torch.from_numpy(queries).to(cost.device, non_blocking=True)


def _twins(objects: PaddedBoxes) -> Tensor:
    """(B, T, T): which targets have the same box, and so are one object with several classes. Each is its own twin."""
    same = (objects.boxes[:, :, None] - objects.boxes[:, None]).abs().amax(-1) <= SAME_BOX
    return same & (objects.present[:, :, None] == objects.present[:, None])


def _cost(predictions: Stages, targets: Targets, weights: TermWeights) -> Tensor:
    """(stages, B, Q, T)"""
    score = predictions.logits.take_along_dim(targets.objects.class_ids[None, :, None], dim=-1).sigmoid()
    as_object = -ALPHA * (1 - score) ** GAMMA * (score + 1e-8).log()
    as_background = -(1 - ALPHA) * score**GAMMA * (1 - score + 1e-8).log()
    predicted, true = predictions.boxes[:, :, :, None], targets.objects.boxes[None, :, None]
    l1 = (predicted - true).abs().sum(-1)
    return (
        weights.classes * (as_object - as_background)
        + weights.l1 * l1
        - weights.giou * generalized_iou(predicted, true)
    )


@dataclass(frozen=True)
class DinoLoss:
    weights: TermWeights = field(default_factory=TermWeights)
    focal_alpha: float = 0.25
    proposal_weight: float = 1.0
    proposal_box_loss: bool = True
    every_layer: bool = True
    iou_targets: tuple[bool, ...] = ()  # these two are as in LossOptions
    class_weights: tuple[float, ...] = ()
    multi_label: bool = False  # targets with the same box share one query, which is a positive for all their classes

    @staticmethod
    def of(settings: ModelSpec, options: LossOptions) -> "DinoLoss":
        return DinoLoss(
            TermWeights(settings.cls_loss_coef, settings.bbox_loss_coef, settings.giou_loss_coef),
            focal_alpha=settings.focal_alpha,
            proposal_weight=settings.interm_loss_coef,
            proposal_box_loss=not settings.no_interm_box_loss,
            every_layer=settings.aux_loss,
            iou_targets=options.iou_targets,
            class_weights=options.class_weights,
            multi_label=bool(settings.class_parents),
        )

    def __call__(self, output: HeadOutput, targets: Targets) -> Losses:
        count = _objects_per_rank(targets)
        queries = match(output.matching, targets, self.weights, _twins(targets.objects) if self.multi_label else None)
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
        class_weights = _by_class(self.class_weights, 1.0, predictions.logits)
        counted = matched * class_weights[objects.class_ids]
        l1 = (boxes - objects.boxes).abs().sum(-1) * counted
        giou = (1 - generalized_iou(boxes, objects.boxes)) * counted
        with torch.no_grad():
            class_ids = objects.class_ids[..., None]  # (B, T, K) all the classes of each object
            if self.multi_label:
                class_ids = torch.where(_twins(objects), class_ids.mT, class_ids)
            by_overlap = _by_class(self.iou_targets, False, predictions.logits)[class_ids]
            scores = torch.where(by_overlap, iou(boxes, objects.boxes)[..., None], 1.0)
            target_scores, positive = _class_targets(predictions.logits, queries[..., None], class_ids, scores)
            # With subclasses, an object of one class may be of another too, so a match says nothing of the others.
            supervised = positive | known_background(predictions.boxes, positive & (not self.multi_label), targets)
        classes = self._focal(predictions.logits, target_scores, positive) * supervised * class_weights
        return torch.stack([term.flatten(1).sum(1) for term in (classes, l1, giou)], dim=1)

    def _focal(self, logits: Tensor, target_scores: Tensor, positive: Tensor) -> Tensor:
        """The focal loss, in the form that also takes scores between 0 and 1 (Li et al., 2020)."""
        balance = torch.where(positive, self.focal_alpha, 1 - self.focal_alpha)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
        return balance * (target_scores - logits.sigmoid()).square() * cross_entropy


def head_loss(
    head: QueryHead,
    memory: Memory,
    targets: Targets,
    loss: DinoLoss,
    settings: ModelSpec,
    max_groups: int | None = None,
) -> Losses:
    """Run `head` with denoising queries, and apply `loss`."""
    objects, number = targets.objects, settings.dn_number if settings.use_dn else 0
    denoising = Denoising(number, settings.dn_label_noise_ratio, settings.dn_box_noise_scale, max_groups)
    num_labels = min(head.class_head.out_features, head.label_embedding.num_embeddings)
    noisy = denoising.queries(objects.class_ids, objects.boxes, objects.present, num_labels)
    losses = loss(head(memory, noisy), targets)
    if noisy is None:  # DDP waits for a gradient of every weight, even from a rank that has no boxes
        return losses._replace(total=losses.total + 0 * head.label_embedding.weight.sum())
    return losses


def _by_class(values: tuple[float, ...], default: float, logits: Tensor) -> Tensor:
    return torch.tensor(values or [default] * logits.shape[-1]).to(logits.device, non_blocking=True)


def _class_targets(logits: Tensor, queries: Tensor, class_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The target score per query and class, and the mask of positives; both shaped as `logits`."""
    stages, batch, count, classes = logits.shape
    spare = count * classes  # unmatched objects land here, and are cut off
    cells = torch.where(queries == UNMATCHED, spare, queries * classes + class_ids).flatten(2)
    target_scores = (
        logits.new_full((stages, batch, spare + 1), -1)
        .scatter(2, cells, scores.flatten(2))[..., :spare]
        .reshape(logits.shape)
    )
    return target_scores.clamp(min=0), target_scores >= 0


def _denoising_matches(predictions: Stages, objects: PaddedBoxes) -> tuple[Tensor, PaddedBoxes, int]:
    """Matches each group's positive queries to the objects that they were made from."""
    layers, _, count, _ = predictions.logits.shape
    max_objects = objects.class_ids.shape[1]
    positives = torch.arange(count, device=objects.class_ids.device).view(-1, 2, max_objects)[:, 0]  # (groups, T)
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
