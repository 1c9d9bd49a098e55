"""The whole detector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import box_convert

from dino_extend.model.architecture import Architecture, BranchShape
from dino_extend.model.backbones import build_backbone
from dino_extend.model.backbones.foreign import ForeignBackbone
from dino_extend.model.duplicates import lower_duplicates
from dino_extend.model.encoder import Encoder, Memory
from dino_extend.model.head import QueryHead
from dino_extend.model.layers import Recomputable, guard_layer_norms
from dino_extend.model.pyramid import Pyramid

FILLER_LOGIT = -50.0  # where a query does not answer for a class; finite in every precision


class DetectorOutput(NamedTuple):
    pred_logits: Tensor  # (B, queries, classes), before the sigmoid
    pred_boxes: Tensor  # (B, queries, 4) centre x, centre y, width, height, in 0..1 of the unpadded picture


class Detector(nn.Module):
    """DINO. `classes` names the columns of its logits."""

    def __init__(self, architecture: Architecture, classes: Sequence[str]) -> None:
        super().__init__()
        self.architecture = architecture
        self.classes = list(classes)
        branch_rows = [list(branch.rows) for branch in architecture.branches]
        own_rows = [row for row in range(architecture.num_classes) if not any(row in rows for rows in branch_rows)]
        self._rows_of_heads = [own_rows, *branch_rows]
        self.backbone = build_backbone(architecture.backbone, architecture.backbone_levels)
        self.pyramid = Pyramid(architecture, self.backbone.widths)
        self.encoder = Encoder(architecture)
        self.head = QueryHead(architecture, own_rows if branch_rows else None)
        self.branches = nn.ModuleList(_branch(architecture, shape) for shape in architecture.branches)
        guard_layer_norms(self)

    @property
    def newest_head(self) -> QueryHead:
        """The one that trains: the last branch, if there are any."""
        return cast(QueryHead, self.branches[-1]) if self.branches else self.head

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        """`images` (B, 3, H, W) are normalised; `padding_mask` (B, H, W) is true on padding."""
        memory = self.encode(images, padding_mask)
        all_logits, all_boxes = [], []
        for head, rows in zip((self.head, *self.branches), self._rows_of_heads, strict=True):
            logits, boxes = (stages[-1] for stages in head(memory).matching)
            all_logits.append(self._widen(logits if head is self.head else lower_duplicates(logits, boxes), rows))
            all_boxes.append(boxes)
        return DetectorOutput(torch.cat(all_logits, dim=1), torch.cat(all_boxes, dim=1))

    def encode(self, images: Tensor, padding_mask: Tensor | None = None) -> Memory:
        _check_inputs(images, padding_mask)
        return self.encoder(*self.pyramid(self.backbone(images), padding_mask))

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Scores (B, K), rows (B, K) and corner boxes (B, K, 4) in 0..1, best first, with no NMS.

        Each set of queries gives its own best `count`, so a branch never crowds out older classes.
        """
        sizes = [self.architecture.num_queries, *(branch.num_queries for branch in self.architecture.branches)]
        sets = zip(
            output.pred_logits.split(sizes, 1), output.pred_boxes.split(sizes, 1), self._rows_of_heads, strict=True
        )
        chosen = [_best_pairs(logits, boxes, rows, count) for logits, boxes, rows in sets]
        scores, rows, boxes = (torch.cat(parts, dim=1) for parts in zip(*chosen, strict=True))
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return scores, rows.gather(1, order), box_convert(boxes.take_along_dim(order[..., None], 1), "cxcywh", "xyxy")

    def configure_training(
        self, *, dropout: float = 0.0, drop_path: float = 0.0, recompute: bool = False, compiled: bool = False
    ) -> None:
        """Set what only matters in training: the two kinds of dropout, activation checkpointing and compilation."""
        users_own = set(self.backbone.body.modules()) if isinstance(self.backbone, ForeignBackbone) else set()
        for module in set(self.modules()) - users_own:
            if isinstance(module, nn.Dropout):
                module.p = dropout
            elif isinstance(module, DropPath):
                module.drop_prob = drop_path
            elif isinstance(module, Recomputable):
                module.recompute, module.compiled = recompute, compiled

    def _widen(self, logits: Tensor, rows: list[int]) -> Tensor:
        if not self.branches:
            return logits
        # A gather, since the ONNX exporter mistranslates an indexed assignment.
        columns = [rows.index(row) if row in rows else len(rows) for row in range(self.architecture.num_classes)]
        with_filler = torch.cat([logits, torch.full_like(logits[..., :1], FILLER_LOGIT)], dim=-1)
        return with_filler.index_select(-1, logits.new_tensor(columns, dtype=torch.long))


def _branch(architecture: Architecture, shape: BranchShape) -> QueryHead:
    rows = len(shape.rows)
    smaller = replace(architecture, num_queries=shape.num_queries, decoder_layers=shape.decoder_layers)
    return QueryHead(replace(smaller, num_classes=rows, num_labels=rows))


def _best_pairs(logits: Tensor, boxes: Tensor, rows: list[int], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best pairs of a query and one of `rows`."""
    scores = logits[..., rows].float().sigmoid().flatten(1)
    scores, pairs = scores.topk(min(count, scores.shape[1]))
    chosen_boxes = boxes.float().take_along_dim(pairs[..., None] // len(rows), dim=1)
    return scores, pairs.new_tensor(rows)[pairs % len(rows)], chosen_boxes


def _check_inputs(images: Tensor, padding_mask: Tensor | None) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
        raise ValueError(
            f"images must be normalised floats of shape (B, 3, H, W), not {images.dtype} {list(images.shape)}"
        )
    expected = [images.shape[0], *images.shape[2:]]
    if padding_mask is not None and (padding_mask.dtype != torch.bool or list(padding_mask.shape) != expected):
        raise ValueError(
            f"padding_mask must be boolean, of shape {expected}, not {padding_mask.dtype} {list(padding_mask.shape)}"
        )
