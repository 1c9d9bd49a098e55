"""The `exact` branch of a transformers detector: a dense head on a feature pyramid of the backbone's maps.

Those maps are finer than DETR's encoder's, and a head with many positives per object learns from few images in far
fewer steps than a copy of the decoder does. It is also the same for every family.
"""

from collections.abc import Sequence
from math import ceil, log
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import PaddedBoxes, Targets
from dino_extend.core.boxes import generalized_iou, iou
from dino_extend.core.detections import FILLER_LOGIT
from dino_extend.models.layers import in_full_precision
from dino_extend.models.protocol import Losses
from dino_extend.models.supervision import known_background
from dino_extend.models.transformers.families import BRANCH_QUERIES

STRIDES = (8, 16, 32)
WIDTH, TOWER_LAYERS = 128, 2
PRIOR_LOGIT = -log(99)
PRIOR_REACH = 2.0  # in strides, from a location to the sides of its first box

POSITIVES = 10  # locations per object
SCORE_POWER, IOU_POWER = 0.5, 6.0  # of task-aligned assignment (Feng et al., 2021)
GIOU_WEIGHT = 4.0


class DensePredictions(NamedTuple):
    """For S locations."""

    logits: Tensor  # (B, S, C)
    boxes: Tensor  # (B, S, 4) centre x, centre y, width, height in 0..1
    cells: Tensor  # (B, S, 4) the locations themselves, as boxes
    features: Tensor  # (B, S, WIDTH)


def _convolution(channels: int, size: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, WIDTH, size, padding=size // 2, bias=False), nn.GroupNorm(16, WIDTH))


def pyramid_inputs(maps: Sequence[Tensor]) -> list[Tensor]:
    """One of the backbone's last maps for each stride."""
    return [*[maps[0]] * len(STRIDES), *maps][-len(STRIDES) :]


class DenseBranch(nn.Module):
    def __init__(self, channels: Sequence[int], num_classes: int, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.laterals = nn.ModuleList(_convolution(count, 1) for count in channels)
        self.tower = nn.Sequential(*(nn.Sequential(*_convolution(WIDTH, 3), nn.SiLU()) for _ in range(TOWER_LAYERS)))
        self.class_head, self.box_head = nn.Linear(WIDTH, num_classes), nn.Linear(WIDTH, 4)
        for head, bias in ((self.class_head, PRIOR_LOGIT), (self.box_head, log(PRIOR_REACH))):
            nn.init.normal_(head.weight, std=0.01)
            nn.init.constant_(head.bias, bias)

    def forward(self, maps: Sequence[Tensor], height: int, width: int) -> DensePredictions:
        """The BRANCH_QUERIES locations that score highest, before NMS."""
        dense = self.everywhere(maps, height, width)
        count = min(BRANCH_QUERIES, int(dense.logits.shape[1]))
        chosen = dense.logits.amax(-1).topk(count).indices
        best = [part.take_along_dim(chosen[..., None], dim=1) for part in dense]
        if count < BRANCH_QUERIES:  # a small image has fewer locations
            padding, values = (0, 0, 0, BRANCH_QUERIES - count), (FILLER_LOGIT, 0, 0, 0)
            best = [F.pad(part, padding, value=value) for part, value in zip(best, values, strict=True)]
        return DensePredictions(*best)

    def everywhere(self, maps: Sequence[Tensor], height: int, width: int) -> DensePredictions:
        """From the backbone's (B, C, H, W) maps of unpadded images of this size."""
        levels: list[Tensor] = []
        cells: list[Tensor] = []
        for lateral, source, stride in reversed(list(zip(self.laterals, pyramid_inputs(maps), STRIDES, strict=True))):
            grid = (ceil(height / stride), ceil(width / stride))
            level = lateral(source)
            if level.shape[2:] != grid:  # a vision transformer's maps all have one stride
                level = F.interpolate(level, grid, mode="bilinear")
            if levels:
                level = level + F.interpolate(levels[-1], scale_factor=2)[..., : grid[0], : grid[1]]
            levels.append(level)
            cells.append((_cells(*grid) * torch.tensor([stride / width, stride / height] * 2)).to(level.device))
        features = torch.cat([self.tower(level).flatten(2) for level in levels], dim=2).transpose(1, 2)
        cell = torch.cat(cells)[None]
        reach = in_full_precision(self.box_head, features).clamp(max=8).exp() * cell[..., 2:].tile(2)
        before, after = reach[..., :2], reach[..., 2:]
        boxes = torch.cat([cell[..., :2] + (after - before) / 2, before + after], dim=-1)
        return DensePredictions(in_full_precision(self.class_head, features), boxes, cell.expand_as(boxes), features)


def _cells(rows: int, columns: int) -> Tensor:
    """(rows * columns, 4) unit boxes."""
    y, x = torch.meshgrid(torch.arange(rows) + 0.5, torch.arange(columns) + 0.5, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x), torch.ones_like(y)], dim=-1).flatten(0, 1)


def dense_loss(images: Sequence[DensePredictions], targets: Targets) -> Losses:
    """Cross-entropy against each positive's quality, and GIoU. Each entry of `images` is a batch of one."""
    terms = torch.stack([_terms(dense, targets.of_images([index])) for index, dense in enumerate(images)]).sum(0)
    if not terms.isfinite().all():
        raise FloatingPointError
    # A batch of negatives must not outweigh one with objects.
    classes, l1, giou = terms[:3] / terms[3].clamp(min=POSITIVES * len(images) / 2)
    return Losses(classes + GIOU_WEIGHT * giou, torch.stack([classes, l1, giou])[None])


def _terms(dense: DensePredictions, targets: Targets) -> Tensor:
    """The sums of the class, L1 and GIoU terms, and of the positives' weights."""
    logits, boxes, cells = (part[0] for part in dense[:3])
    objects = PaddedBoxes(*(column[0, : targets.counts[0]] for column in targets.objects))
    locations, owners, quality = _assign(logits, boxes, cells, objects)
    wanted = torch.zeros_like(logits).index_put((locations, objects.class_ids[owners]), quality)
    known = (wanted > 0) | known_background(dense.boxes[None].detach(), (wanted > 0)[None, None], targets)[0, 0]
    classes = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * known
    found, true = boxes[locations], objects.boxes[owners]
    l1, giou = (found - true).abs().sum(-1), 1 - generalized_iou(found, true)
    return torch.stack([classes.sum(), (l1 * quality).sum(), (giou * quality).sum(), quality.sum()])


@torch.no_grad()
def _assign(logits: Tensor, boxes: Tensor, cells: Tensor, objects: PaddedBoxes) -> tuple[Tensor, Tensor, Tensor]:
    """The positive locations, each one's object, and its target score."""
    if not len(objects.boxes):
        return objects.class_ids, objects.class_ids, objects.scores
    # (S, T). An object counts as at least one finest cell in size, so that each holds a location.
    sides = torch.maximum(objects.boxes[:, 2:], cells[-1, 2:])
    inside = ((cells[:, None, :2] - objects.boxes[:, :2]).abs() <= sides / 2).all(-1)
    overlaps = iou(boxes[:, None], objects.boxes) * inside
    alignment = logits[:, objects.class_ids].sigmoid() ** SCORE_POWER * overlaps**IOU_POWER
    lowest = alignment.topk(min(POSITIVES, len(alignment)), dim=0).values[-1]
    best, owners = (overlaps * (alignment >= lowest)).max(1)
    locations = best.nonzero()[:, 0]
    # Each object's best location aims at the highest IoU that the object has.
    scale = overlaps.amax(0) / alignment.amax(0).clamp(min=1e-30)
    return locations, owners[locations], (alignment * scale)[locations, owners[locations]]
