"""Puts the add-ons' detections among a graph's own rows, in its layout. These steps are traced into the file."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.boxes import iou
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput, QuerySet
from dino_extend.models.extended import SAME_OBJECT_IOU
from dino_extend.models.opaque.extended import ExtendedOpaque
from dino_extend.models.opaque.graph import Graph
from dino_extend.models.opaque.layouts import Rows
from dino_extend.models.protocol import Base, Stage

NEW_ROWS_SHARE = 3  # new classes take at most one in so many rows of a list whose length is fixed
BACKGROUND_LOGIT = -12.0  # a sigmoid makes nothing of it


class _GivenMaps(Base):
    """Stands in for the base, whose own graph computes these maps. It detects nothing."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes, self.maps = list(classes), list[Tensor]()

    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]:
        return self.maps

    def forward_with_maps(
        self, images: Tensor, padding_mask: Tensor | None = None
    ) -> tuple[DetectorOutput, dict[Stage, list[Tensor]]]:
        shape = (images.shape[0], 1)
        return DetectorOutput(
            images.new_full((*shape, len(self.classes)), FILLER_LOGIT), images.new_zeros(*shape, 4)
        ), {}


class Joiner(nn.Module):
    """Takes `model` over. New rows follow the old, since clients take one class from a row."""

    def __init__(self, model: ExtendedOpaque, graph: Graph) -> None:
        super().__init__()
        self.given = _GivenMaps(model.base.classes)
        model.register_module("base", self.given)
        self.model, self.layout, self.facts = model, graph.layout, graph.facts

    def query_sets(self) -> tuple[QuerySet, ...]:
        """Of the joined graph."""
        return *self.facts.query_sets, *self.model.query_sets[1:]

    def forward(self, images: Tensor, *others: Tensor) -> list[Tensor]:
        """From the graph's inputs, its outputs and its (B, C, H, W) maps, to the outputs that replace its own."""
        torch._C._jit_set_onnx_log_enabled(False)  # or an error in the exporter would print the whole graph
        inputs, outputs = len(self.layout.inputs) - 1, len(self.layout.outputs)
        sizes = others[0] if inputs else torch.stack([torch.as_tensor(images.shape[axis]) for axis in (3, 2)])[None]
        old = self.layout.rows(others[inputs : inputs + outputs], self.facts.num_classes)
        self.given.maps = [level.float().permute(0, 2, 3, 1) for level in others[inputs + outputs :]]
        logits, boxes = (part[:, 1:] for part in self.model.on_canvas(images.float()))
        if self.model.replaces:
            old = self._without_replaced(old, self.layout.read_boxes(old["boxes"], sizes), logits, boxes)
        boxes = self.layout.written_boxes(boxes, sizes)
        return self.layout.packed((self._ranked if "label" in old else self._appended)(old, logits, boxes))

    def _appended(self, old: Rows, logits: Tensor, boxes: Tensor) -> Rows:
        added, old = (0, len(self.model.classes) - self.facts.num_classes), dict(old)
        new: Rows = {"boxes": boxes}
        if "logits" in old:
            old["logits"] = F.pad(old["logits"], added, value=FILLER_LOGIT)
            new["logits"] = _for_softmax_too(logits) if self.layout.has_softmax_clients else logits
        else:
            old["scores"], new["scores"] = F.pad(old["scores"], added), logits.sigmoid()
        if "objectness" in old:  # clients test this alone first, and then its product with a class's score
            new["objectness"] = new["scores"].amax(2, keepdim=True)
            new["scores"] = new["scores"] / new["objectness"].clamp(min=1e-12)
        return {field: torch.cat([part, new[field].to(part.dtype)], dim=1) for field, part in old.items()}

    def _ranked(self, old: Rows, logits: Tensor, boxes: Tensor) -> Rows:
        """The list keeps its length and stays best first, as clients read only its start. Its worst rows make room."""
        first, count = self.facts.num_classes, len(self.model.classes) - self.facts.num_classes
        queries = sum(each.size for each in self.model.query_sets[1:])
        most = min(queries, max(1, self.facts.query_sets[0].size // NEW_ROWS_SHARE))
        best, pairs = (part[..., None] for part in logits[..., first:].flatten(1).topk(most))
        scores, rows = best.sigmoid(), pairs.div(count, rounding_mode="trunc")
        new = {"boxes": boxes.take_along_dim(rows, dim=1), "score": scores, "label": first + pairs - rows * count}
        kept = scores > self.facts.min_score
        both = {field: torch.cat([part, (new[field] * kept).to(part.dtype)], dim=1) for field, part in old.items()}
        order = both["score"].float().topk(old["score"].shape[1], dim=1).indices
        return {field: part.take_along_dim(order, dim=1) for field, part in both.items()}

    def _without_replaced(self, old: Rows, old_boxes: Tensor, logits: Tensor, boxes: Tensor) -> Rows:
        """As in the extended model, whose own step has seen only the add-ons' rows."""
        same_object = iou(old_boxes[:, :, None], boxes[:, None]) > SAME_OBJECT_IOU  # (B, N, Q)
        removes = _removals(self.model.replaces, logits.shape[2], self.facts.num_classes)
        removed = same_object.float() @ ((logits > 0).float() @ removes) > 0  # (B, N, the base's classes)
        if "label" in old:
            own = removed.float().take_along_dim(old["label"].long().clamp(min=0), dim=2) > 0
            return old | {"score": old["score"].masked_fill(own, 0)}
        if "scores" in old:
            return old | {"scores": old["scores"].masked_fill(removed, 0)}
        left = old["logits"].masked_fill(removed, FILLER_LOGIT)
        if self.layout.has_softmax_clients:  # which would give the row's whole score to its next class
            best = left.amax(2, keepdim=True)
            background = torch.where(best < old["logits"].amax(2, keepdim=True), best + 1, left[..., :1])
            left = torch.cat([background, left[..., 1:]], dim=2)
        return old | {"logits": left}


def _removals(replaces: Mapping[int, Sequence[int]], classes: int, old_classes: int) -> Tensor:
    """(classes, old classes): 1 where the first removes the label of the second."""
    return torch.tensor([[float(old in replaces.get(own, ())) for old in range(old_classes)] for own in range(classes)])


def _for_softmax_too(logits: Tensor) -> Tensor:
    """RF-DETR's own client takes a sigmoid, and Frigate a softmax in which column 0 is the background.

    No logits give both the same scores: the softmax would make any row certain unless column 0 outweighs it, and the
    sigmoid would then detect class 0. So scores under 0.5 move down to column 0, where the softmax reads them as they
    were and the sigmoid as almost nothing. Both then keep the same rows at a threshold of 0.5.
    """
    lowered = torch.where((logits < 0) & (logits > FILLER_LOGIT), (logits + BACKGROUND_LOGIT).clamp(min=-45), logits)
    return torch.cat([torch.full_like(logits[..., :1], BACKGROUND_LOGIT), lowered[..., 1:]], dim=2)
