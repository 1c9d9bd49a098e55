"""The dense add-on: a small head on a feature pyramid of the base's backbone maps, for any family.

A head with many positives per object learns from few images in far fewer steps than a copy of a decoder does.
A refiner then corrects its best boxes.
"""

from collections.abc import Sequence
from copy import deepcopy
from math import log
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import Batch, PaddedBoxes, Targets, unpadded
from dino_extend.core.boxes import generalized_iou, iou, matrix_nms, with_sides_moved
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput
from dino_extend.core.free_sizes import at_most, length, size_of, sizes_are_free, steps_in
from dino_extend.models.add_ons.config import STRIDES, DenseConfig
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.add_ons.refiner import Refiner, TrainingImage
from dino_extend.models.add_ons.running_prototypes import RunningPrototypes
from dino_extend.models.layers import evaluating, in_full_precision
from dino_extend.models.protocol import Base, Losses, Network, ParameterGroup
from dino_extend.models.supervision import known_background
from dino_extend.models.transformers.forward import backbone_maps
from dino_extend.spec import ModelSpec

PRIOR_LOGIT = -log(99)
PRIOR_REACH = 2.0  # in strides, from a location to the sides of its first box

POSITIVES = 10  # locations per object
SCORE_POWER, IOU_POWER = 0.5, 6.0  # of task-aligned assignment (Feng et al., 2021)
GIOU_WEIGHT = 4.0
PROPOSALS = 300  # from which the refiner draws its hard negatives
TRUST = 0.75  # a box moves by this share of the refiner's shifts, since the two make independent errors


class DensePredictions(NamedTuple):
    """For S locations."""

    logits: Tensor  # (B, S, C)
    boxes: Tensor  # (B, S, 4) centre x, centre y, width, height in 0..1
    cells: Tensor  # (B, S, 4) the locations themselves, as boxes
    pixels: Tensor  # (B, 3, H, W)
    maps: Sequence[Tensor]  # (B, channels, rows, columns) each, the backbone's

    def each_image(self) -> list["DensePredictions"]:
        """As batches of one."""
        return [
            DensePredictions(logits[None], boxes[None], cells[None], pixels[None], [level[None] for level in maps])
            for logits, boxes, cells, pixels, *maps in zip(*self[:4], *self.maps, strict=True)
        ]

    def patches(self) -> Tensor:
        """The middle map, as a refiner reads it."""
        middle = self.maps[1].permute(0, 2, 3, 1)
        return F.layer_norm(middle, [int(middle.shape[3])])

    @torch.no_grad()
    def proposals(self) -> tuple[Tensor, Tensor]:
        """Of a batch of one: the best boxes, and their scores."""
        scores, chosen = self.logits[0].amax(1).sigmoid().topk(min(PROPOSALS, self.logits.shape[1]))
        return self.boxes[0, chosen], scores


def _convolution(channels: int, width: int, size: int, stride: int = 1, *, activates: bool = True) -> nn.Sequential:
    layers = nn.Conv2d(channels, width, size, stride, size // 2, bias=False), nn.GroupNorm(min(16, width // 4), width)
    return nn.Sequential(*layers, *[nn.SiLU()] * activates)


def _stem(width: int) -> nn.Sequential:
    """At the finest stride. It shows edges, and whatever the base has learnt to overlook."""
    first = _convolution(3, 16, 3, 2), _convolution(16, 32, 3, 2), _convolution(32, 32, 3)
    return nn.Sequential(*first, _convolution(32, width, 3, 2, activates=False))


def _pyramid_inputs(maps: Sequence[Tensor]) -> list[Tensor]:
    """One of the backbone's last maps for each stride."""
    return [*[maps[0]] * len(STRIDES), *maps][-len(STRIDES) :]


class DenseAddOn(AddOn):
    def __init__(self, config: DenseConfig, num_classes: int, base: Base) -> None:
        super().__init__()
        self.num_queries, self.stage = config.num_queries, None if config.own_backbone else "backbone"
        with torch.no_grad(), evaluating(base):
            maps = _pyramid_inputs(base.feature_maps(torch.zeros(1, 3, 64, 64), "backbone"))
        self.backbone = deepcopy(cast(Network, base).backbone) if config.own_backbone else None
        width, depth = (64, 1) if config.has_stem else (128, 2)
        self.laterals = nn.ModuleList(_convolution(level.shape[-1], width, 1, activates=False) for level in maps)
        self.stem = _stem(width) if config.has_stem else None
        self.fusions = nn.ModuleList(_convolution(width, width, 3) if self.stem else nn.Identity() for _ in STRIDES)
        self.tower = nn.Sequential(*(_convolution(width, width, 3) for _ in range(depth)))
        self.class_head, self.box_head = nn.Linear(width, num_classes), nn.Linear(width, 4)
        self.prototypes = RunningPrototypes(num_classes, sum(one.shape[-1] for one in maps)) if self.stem else None
        self.refiner = Refiner(num_classes, maps[1].shape[-1]) if self.stem else None
        for head, bias in ((self.class_head, PRIOR_LOGIT), (self.box_head, log(PRIOR_REACH))):
            nn.init.normal_(head.weight, std=0.01)
            nn.init.constant_(head.bias, bias)

    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        """The locations that score highest."""
        dense = self._everywhere(images, features)
        count = at_most(length(dense.logits, 1), self.num_queries)
        chosen = dense.logits.amax(-1).topk(count).indices
        logits, boxes = (part.take_along_dim(chosen[..., None], dim=1) for part in dense[:2])
        if self.prototypes:
            logits = logits - self.prototypes(dense.maps, boxes)
        if sizes_are_free() or count < self.num_queries:  # a small image has fewer locations
            padding = (0, 0, 0, self.num_queries - count)
            logits, boxes = F.pad(logits, padding, value=FILLER_LOGIT), F.pad(boxes, padding)
        if not self.refiner:
            return DetectorOutput(logits, boxes)
        corrections, shifts = self.refiner(images, dense.patches(), boxes)
        return DetectorOutput(logits + corrections * (boxes[..., 2:3] > 0), with_sides_moved(boxes, TRUST * shifts))

    def suppress(self, logits: Tensor, boxes: Tensor, slack: float) -> Tensor:
        """A stored add-on without a stem keeps the NMS that its thresholds were measured with."""
        return matrix_nms(logits, boxes, slack) if self.stem else super().suppress(logits, boxes, slack)

    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        """Images of one size run together, and none is padded."""
        images, dense = unpadded(batch.images, batch.padding_mask), dict[int, DensePredictions]()
        for shape in dict.fromkeys(image.shape for image in images):
            group = [index for index, image in enumerate(images) if image.shape == shape]
            maps = [torch.stack(level) for level in zip(*(features[index] for index in group), strict=True)]
            together = self._everywhere(base.fitted(torch.stack([images[index] for index in group])), maps)
            dense |= zip(group, together.each_image(), strict=True)
        return self._dense_loss([dense[index] for index in range(len(images))], batch.targets)

    def _dense_loss(self, images: Sequence[DensePredictions], targets: Targets) -> Losses:
        """Cross-entropy against each positive's quality, and GIoU. Each entry of `images` is a batch of one."""
        labelled = [(dense, targets.of_images([index])) for index, dense in enumerate(images)]
        terms = torch.stack([_terms(dense, own, self.prototypes) for dense, own in labelled]).sum(0)
        if not terms.isfinite().all():
            raise FloatingPointError
        # A batch of negatives must not outweigh one with objects.
        classes, l1, giou = terms[:3] / terms[3].clamp(min=POSITIVES * len(images) / 2)
        total = classes + GIOU_WEIGHT * giou
        if self.refiner:
            for_refiner = [TrainingImage(one.pixels, one.patches(), *one.proposals(), own) for one, own in labelled]
            total = total + self.refiner.loss(for_refiner).total
        return Losses(total, torch.stack([classes, l1, giou])[None])

    def parameter_group(self, name: str) -> ParameterGroup:
        """Its class head starts from random weights like the rest, and so needs no higher learning rate."""
        return "add_on" if self.stem and "class_head." in name else super().parameter_group(name)

    def _everywhere(self, images: Tensor, features: Sequence[Tensor]) -> DensePredictions:
        width, height = size_of(images)
        maps = backbone_maps(self.backbone, images) if self.backbone else [one.permute(0, 3, 1, 2) for one in features]
        levels: list[Tensor] = []
        cells: list[Tensor] = []
        pyramid = zip(self.laterals, self.fusions, _pyramid_inputs(maps), STRIDES, strict=True)
        for lateral, fusion, source, stride in reversed(list(pyramid)):
            grid = (steps_in(height, stride), steps_in(width, stride))
            level = lateral(source)
            if sizes_are_free() or level.shape[2:] != grid:  # a vision transformer's maps all have one stride
                level = F.interpolate(level, grid, mode="bilinear")
            if levels:
                level = level + F.interpolate(levels[-1], scale_factor=2)[..., : grid[0], : grid[1]]
            if self.stem and stride == STRIDES[0]:
                level = level + self.stem(images.contiguous(memory_format=torch.channels_last))
            levels.append(fusion(level))
            cells.append((_cells(*grid) * torch.tensor([stride / width, stride / height] * 2)).to(level.device))
        tokens = torch.cat([self.tower(level).flatten(2) for level in levels], dim=2).transpose(1, 2)
        cell = torch.cat(cells)[None]
        reach = in_full_precision(self.box_head, tokens).clamp(max=8).exp() * cell[..., 2:].tile(2)
        before, after = reach[..., :2], reach[..., 2:]
        boxes = torch.cat([cell[..., :2] + (after - before) / 2, before + after], dim=-1)
        logits = in_full_precision(self.class_head, tokens)
        return DensePredictions(logits, boxes, cell.expand_as(boxes), images, _pyramid_inputs(maps))


def _cells(rows: int, columns: int) -> Tensor:
    """(rows * columns, 4) unit boxes."""
    y, x = torch.meshgrid(torch.arange(rows) + 0.5, torch.arange(columns) + 0.5, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x), torch.ones_like(y)], dim=-1).flatten(0, 1)


def _terms(dense: DensePredictions, targets: Targets, prototypes: RunningPrototypes | None) -> Tensor:
    """The sums of the class, L1 and GIoU terms, and of the positives' weights."""
    logits, boxes, cells = (part[0] for part in dense[:3])
    objects = PaddedBoxes(*(column[0, : targets.counts[0]] for column in targets.objects))
    locations, owners, quality = _assign(logits, boxes, cells, objects)
    positives = locations, objects.class_ids[owners]
    wanted = torch.zeros_like(logits).index_put(positives, quality)
    if prototypes and len(objects.boxes):  # the head learns to make up what a rare look of its class loses
        logits = logits.index_put(positives, logits[positives] - prototypes.learn(dense.maps, objects)[owners])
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
