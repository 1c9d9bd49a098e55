"""A detector's raw outputs, and the one post-processing that turns them into detections."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dino_extend.core.boxes import suppress_duplicates

FILLER_LOGIT = -50.0  # for a class that a query does not predict; finite in every precision
MIN_SCORE = 1e-21  # just over that logit's: a lower score is a query that detects nothing


class DetectorOutput(NamedTuple):
    pred_logits: Tensor  # (B, queries, classes), before the sigmoid
    pred_boxes: Tensor  # (B, queries, 4) centre x, centre y, width, height, in 0..1 of the unpadded image


@dataclass(frozen=True)
class QuerySet:
    """Consecutive queries, and the columns of `pred_logits` that they predict. ONNX metadata stores these."""

    size: int
    columns: tuple[int, ...]
    nms_columns: tuple[int, ...] = ()  # those whose duplicates are still in the logits

    def renumbered(self, new_ids: Sequence[int]) -> "QuerySet":
        columns, nms_columns = (tuple(new_ids[old] for old in each) for each in (self.columns, self.nms_columns))
        return QuerySet(self.size, columns, nms_columns)


def widen(logits: Tensor, class_ids: Sequence[int], num_classes: int) -> Tensor:
    """The logits (..., len(class_ids)) of one query set, with a column for every class."""
    # A gather, since the ONNX exporter mistranslates an indexed assignment.
    places = {class_id: place for place, class_id in enumerate(class_ids)}
    columns = [places.get(class_id, len(places)) for class_id in range(num_classes)]
    with_filler = torch.cat([logits, torch.full_like(logits[..., :1], FILLER_LOGIT)], dim=-1)
    return with_filler.index_select(-1, logits.new_tensor(columns, dtype=torch.long))


def select_top(output: DetectorOutput, query_sets: Sequence[QuerySet], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores (B, K), labels (B, K) and corner boxes (B, K, 4) in 0..1, best first.

    Each query set gives its own top `count`, so an add-on never crowds out older classes.
    """
    from torchvision.ops import box_convert  # slow to import, and `inspect` and `remap` need none of it

    chosen, start = [], 0
    for each in query_sets:
        logits, own_boxes = (part[:, start : start + each.size].float() for part in output)
        if nms := list(each.nms_columns):
            logits = logits.index_copy(
                2, logits.new_tensor(nms).long(), suppress_duplicates(logits[..., nms], own_boxes)
            )
        scores = logits[..., list(each.columns)].sigmoid().flatten(1)
        scores, pairs = scores.topk(min(count, scores.shape[1]))
        width = len(each.columns)
        chosen.append((scores, pairs.new_tensor(each.columns)[pairs % width], start + pairs // width))
        start += each.size
    scores, labels, queries = (torch.cat(parts, dim=1) for parts in zip(*chosen, strict=True))
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    boxes = output.pred_boxes.float().take_along_dim(queries.gather(1, order)[..., None], dim=1)
    return scores, labels.gather(1, order), box_convert(boxes, "cxcywh", "xyxy")


@dataclass(frozen=True)
class Detections:
    """One image's detections, best first."""

    boxes: np.ndarray  # (K, 4) float32 left, top, right, bottom in the original's pixels
    scores: np.ndarray  # (K,) float32
    labels: np.ndarray  # (K,) int64 class ids

    @staticmethod
    def empty() -> "Detections":
        return Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))

    @staticmethod
    def join(parts: Sequence["Detections"]) -> "Detections":
        """One after another, and so no longer best first."""
        columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
        return Detections(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, boxes=self.boxes[chosen], scores=self.scores[chosen], labels=self.labels[chosen])

    def entries(self) -> Iterator[tuple[list[float], float, int]]:
        """Each (box, score, label) as plain numbers."""
        return zip(self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), strict=True)

    def above(self, threshold: float | np.ndarray) -> Self:
        """Those that score at least `threshold`: one number, or one per detection."""
        return self[self.scores >= threshold]

    def nms(self, iou: float) -> Self:
        """Without the boxes that overlap a better one of their class by more than `iou`."""
        from torchvision.ops import batched_nms

        kept = batched_nms(*map(torch.from_numpy, (self.boxes, self.scores, self.labels)), iou)
        return self[np.sort(kept.numpy())]

    def of_classes(self, class_ids: Sequence[int]) -> Self:
        return self[np.isin(self.labels, class_ids)]

    def shifted(self, by_class: Mapping[int, float]) -> Self:
        """With these added to the classes' logits."""
        factors = np.exp([by_class.get(label, 0) for label in self.labels.tolist()])
        scores = np.where(factors == 1, self.scores, self.scores * factors / (1 + self.scores * (factors - 1)))
        return replace(self, scores=scores.astype(np.float32))[np.argsort(-scores, kind="stable")]

    def renumbered(self, mapping: Mapping[int, int]) -> "Detections":
        """In another model's class ids, without the classes that `mapping` lacks."""
        kept = self.of_classes(list(mapping))
        return replace(kept, labels=np.array([mapping[label] for label in kept.labels], dtype=np.int64))


def indices_by_class(labels: np.ndarray, class_count: int) -> list[np.ndarray]:
    """For each class id, where `labels` has it, in order. One sort takes the place of a pass for each class."""
    return np.split(labels.argsort(kind="stable"), np.bincount(labels, minlength=class_count).cumsum()[:-1])


def corner_and_size(boxes: np.ndarray) -> np.ndarray:
    """Corners as COCO's left, top, width, height, in float64 and in the row order that pycocotools assumes."""
    sized = boxes.astype(np.float64, order="C")
    sized[:, 2:] -= sized[:, :2]
    return sized


def coco_boxes(boxes: np.ndarray) -> list[list[float]]:
    return corner_and_size(boxes).tolist()
