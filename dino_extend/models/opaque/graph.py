"""An ONNX graph of a known layout, as a base."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from dino_extend.core.boxes import cornered, iou
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput, QuerySet
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.preprocessing import MAX_SIDE
from dino_extend.models.opaque.base import OpaqueBase, as_queries
from dino_extend.models.opaque.canvas import Canvas
from dino_extend.models.opaque.feature_maps import find_feature_maps
from dino_extend.models.opaque.layouts import LAYOUTS, OnnxLayout, Rows
from dino_extend.models.opaque.session import GraphSession, sizes_of

if TYPE_CHECKING:
    from onnx import ModelProto

NMS_MIN_SCORE = 0.001  # as when Ultralytics validates
TRACED_CANDIDATES, NMS_ROUNDS = 1000, 8

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


@dataclass(frozen=True)
class GraphFacts:
    """What was found out about a graph. Files store this."""

    layout: str  # a key of LAYOUTS
    outputs: tuple[str, ...]  # the names of the layout's
    size: tuple[Side, Side]  # (width, height): the only one that it takes, or else its usual one
    has_free_size: bool
    step: Side  # a free side is a multiple of this
    batch: PositiveInt | None  # None if it is free
    query_sets: tuple[QuerySet, ...]  # several if it holds add-ons
    min_score: float = 0.0  # the graph's own NMS drops what is lower
    licence: str = ""

    @property
    def num_classes(self) -> int:
        return 1 + max(column for each in self.query_sets for column in each.columns)


@dataclass(frozen=True)
class Graph:
    facts: GraphFacts
    serialised: bytes = field(repr=False, compare=False)
    source: object = field(repr=False, compare=False)  # its file, for messages

    @property
    def layout(self) -> OnnxLayout:
        return LAYOUTS[self.facts.layout]

    @property
    def num_queries(self) -> int:
        return sum(each.size for each in self.facts.query_sets)

    def parsed(self) -> "ModelProto":
        try:
            return require("onnx").load_from_string(self.serialised)
        except require("google.protobuf.message").DecodeError as error:
            raise DinoExtendError(f"The ONNX graph in {self.source} is damaged: copy the file again.") from error

    def blank(self) -> Tensor:
        return torch.zeros(self.facts.batch or 1, 3, *self.facts.size[::-1])

    def summary(self) -> dict[str, str]:
        facts = self.facts
        sides = f"any multiples of {facts.step}" if facts.has_free_size else "{} x {}".format(*facts.size)
        summary = {
            "input": f"{sides}, {'letterboxed' if self.layout.letterboxes else 'stretched'}",
            "batch": str(facts.batch or "any"),
            "outputs": ", ".join(facts.outputs),
            "licence": facts.licence,
        }
        return {label: text for label, text in summary.items() if text}

    @cached_property
    def feature_map_names(self) -> tuple[str, ...]:
        return find_feature_maps(self.parsed(), self.blank(), self.source)


class GraphBase(OpaqueBase):
    def __init__(self, graph: Graph, classes: Sequence[str]) -> None:
        super().__init__()
        facts = graph.facts
        self.graph, self.classes, self.query_sets = graph, list(classes), facts.query_sets
        self.canvas = Canvas(None if facts.has_free_size else facts.size, facts.step, graph.layout.letterboxes)
        self.batch_size = facts.batch or 1  # the one that wastes no work
        self.map_names: tuple[str, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        """A session cannot be copied or pickled, so a copy makes its own."""
        return {name: value for name, value in super().__getstate__().items() if name != "session"}

    @cached_property
    def session(self) -> GraphSession:
        return GraphSession(self.graph.parsed(), (*self.graph.facts.outputs, *self.map_names), self.graph.source)

    def show_maps(self, wanted: Sequence[tuple[str, ...]]) -> None:
        """Call before it first runs, with the names that each add-on reads."""
        if len(set(wanted)) > 1:
            raise DinoExtendError(f"The add-ons read different maps of {self.graph.source}. Train the older again.")
        self.map_names = next(iter(wanted), ())

    def weight_bytes(self) -> int:
        return len(self.graph.serialised)

    def detect(self, canvases: Tensor) -> tuple[DetectorOutput, list[Tensor]]:
        tensors, count = self.session(canvases), len(self.graph.facts.outputs)
        rows, maps = self._rows(tensors[:count]), [level.permute(0, 2, 3, 1) for level in tensors[count:]]
        boxes = self.graph.layout.read_boxes(rows["boxes"], sizes_of(canvases))
        if "logits" in rows:
            return DetectorOutput(rows["logits"].float(), boxes), maps
        scores, labels = self.graph.layout.best_classes(rows)
        if len(unknown := labels[(scores > 0) & ((labels < 0) | (labels >= len(self.classes)))]):
            raise DinoExtendError(
                f"{self.graph.source} gives the class id {unknown[0]}, but has names for only {len(self.classes)} "
                "classes. Give one name for each, from class id 0, with --classes."
            )
        if torch.jit.is_tracing():
            return self._traceable_queries(boxes, scores, labels), maps
        each = map(self._queries, boxes, scores, labels)
        return DetectorOutput(*map(torch.cat, zip(*each, strict=True))), maps

    def _rows(self, outputs: Sequence[Tensor]) -> Rows:
        if any(output.isnan().any() for output in outputs):
            raise DinoExtendError(f"{self.graph.source} gives NaN. Export it again, in full precision.")
        try:
            return self.graph.layout.rows(outputs, len(self.classes))
        except RuntimeError as error:
            raise DinoExtendError(
                f"{self.graph.source} gives {[list(output.shape) for output in outputs]}, which does not fit its "
                f"{len(self.classes)} classes. Export it again."
            ) from error

    def _queries(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> DetectorOutput:
        """Of one image. Each query set takes the detections of its own classes."""
        from torchvision.ops import batched_nms  # slow to import

        if (nms_iou := self.graph.layout.nms_iou) is not None:
            kept = (scores > NMS_MIN_SCORE).nonzero()[:, 0]
            kept = kept[batched_nms(cornered(boxes[kept]), scores[kept], labels[kept], nms_iou)]
            boxes, scores, labels = boxes[kept], scores[kept], labels[kept]
        sets = []
        for each in self.graph.facts.query_sets:
            own = scores * torch.isin(labels, torch.tensor(each.columns))
            sets.append(as_queries(boxes, own, labels, each.size, len(self.classes)))
        return DetectorOutput(*(torch.cat(parts, dim=1) for parts in zip(*sets, strict=True)))

    def _traceable_queries(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> DetectorOutput:
        """As `_queries`, for a batch. The rounds converge to ordinary NMS (Cluster-NMS, Zheng et al., 2021)."""
        size = self.graph.num_queries
        boxes, scores, labels = _best(boxes, scores, labels, TRACED_CANDIDATES)
        if (nms_iou := self.graph.layout.nms_iou) is not None:
            is_rival = (iou(boxes[:, :, None], boxes[:, None]) > nms_iou) & (labels[:, :, None] == labels[:, None])
            ranks = torch.arange(int(scores.shape[1]))
            suppresses, kept = (is_rival & (ranks[:, None] > ranks)).float(), torch.ones_like(scores)
            for _ in range(NMS_ROUNDS):
                kept = ((suppresses @ kept[..., None])[..., 0] < 0.5).float()
            scores = scores * kept * (scores > NMS_MIN_SCORE)
        boxes, scores, labels = _best(boxes, scores, labels, size)
        is_own = (labels[..., None] == torch.arange(len(self.classes))) & (scores[..., None] > 0)
        odds = scores.clamp(min=1e-30) / (1 - scores).clamp(min=1e-7)
        logits, padding = (
            torch.where(is_own, odds.log()[..., None], FILLER_LOGIT),
            (0, 0, 0, size - int(scores.shape[1])),
        )
        return DetectorOutput(
            F.pad(logits, padding, value=FILLER_LOGIT), F.pad(boxes * (scores[..., None] > 0), padding)
        )


def _best(boxes: Tensor, scores: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    scores, rows = scores.topk(min(count, int(scores.shape[1])))
    return boxes.take_along_dim(rows[..., None], dim=1), scores, labels.gather(1, rows)
