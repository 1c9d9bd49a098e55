"""Whether an ONNX graph answers as a detector does, whatever the order of the queries."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dino_extend.deploy.interface import OUTPUTS
from dino_extend.deploy.metadata import read_metadata
from dino_extend.deploy.session import Session
from dino_extend.deploy.ties import Expected, expected_output
from dino_extend.model import Detector

if TYPE_CHECKING:
    from onnx import ModelProto

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Parity:
    """The largest differences between paired queries. They are infinite for outputs that cannot be paired."""

    score_error: float  # after the sigmoid
    box_error: float  # in 0..1 of the picture
    same_ranking_used: bool  # near-tied proposals swapped ranks, so PyTorch was given the graph's ranking

    def ok(self, tolerance: float = TOLERANCE) -> bool:
        return max(self.score_error, self.box_error) <= tolerance

    def __str__(self) -> str:
        ranking = ", under the same ranking of tied proposals" if self.same_ranking_used else ""
        return f"scores differ by up to {self.score_error:.1e} and boxes by up to {self.box_error:.1e}{ranking}"


def check_parity(
    detector: Detector, onnx_model: "ModelProto", batches: Iterable[Tensor], tie_width: float = TOLERANCE
) -> Parity:
    """Run both on each batch of normalised images. Logits within `tie_width` of each other count as tied."""
    metadata = read_metadata({entry.key: entry.value for entry in onnx_model.metadata_props})
    added_columns = int(metadata is not None and metadata.added_background)
    return session_parity(detector, Session(onnx_model), added_columns, batches, tie_width)


def session_parity(
    detector: Detector, session: Session, added_columns: int, batches: Iterable[Tensor], tie_width: float
) -> Parity:
    """For a graph that is already loaded, and whose first `added_columns` the detector lacks."""
    errors, same_ranking_used = [], False
    for images in batches:
        outputs, rankings = session.with_rankings(images)
        expected = expected_output(detector, images, rankings, tie_width)
        logits, boxes = (outputs[name].float() for name in OUTPUTS)
        errors += _errors(logits, boxes, expected, added_columns)
        same_ranking_used |= expected.same_ranking_used
    score_errors, box_errors = zip(*errors, strict=True)
    return Parity(max(score_errors), max(box_errors), same_ranking_used)


def _errors(logits: Tensor, boxes: Tensor, expected: Expected, added_columns: int) -> list[tuple[float, float]]:
    """The score error and the box error of each picture. An added background must score nothing."""
    allowed = F.pad(torch.stack([expected.logits, expected.other_logits], 1).sigmoid(), (added_columns, 0))
    fits = logits.shape == allowed[:, 0].shape and boxes.shape == expected.boxes.shape
    if not fits or any(part.isnan().any() for part in (logits, boxes, allowed, expected.boxes)):
        return [(math.inf, math.inf)]
    return [_paired(*picture) for picture in zip(logits.sigmoid(), boxes, allowed, expected.boxes, strict=True)]


def _paired(scores: Tensor, boxes: Tensor, allowed_scores: Tensor, expected_boxes: Tensor) -> tuple[float, float]:
    """Pairs the queries one to one. Each of `scores` (Q, C) may be either of `allowed_scores` (2, Q, C)."""
    box_errors = torch.cdist(boxes, expected_boxes, p=math.inf).nan_to_num()  # (Q, Q)
    score_errors = torch.zeros_like(box_errors)
    for column, allowed in zip(scores.T, allowed_scores.permute(2, 0, 1), strict=True):
        score_errors = score_errors.maximum((column[:, None] - allowed[:, None]).abs().amin(0))
    pairs = linear_sum_assignment(score_errors.maximum(box_errors).numpy())
    return score_errors[pairs].max().item(), box_errors[pairs].max().item()
