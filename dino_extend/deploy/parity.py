"""Whether an ONNX graph's outputs match a detector's, whatever the order of the queries."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dino_extend.deploy.metadata import OUTPUTS, read_metadata
from dino_extend.deploy.onnx_runtime import Ranking, Session
from dino_extend.evaluation.predict import input_device
from dino_extend.models import Detector

if TYPE_CHECKING:
    from onnx import ModelProto


TOLERANCE = 1e-3
# Rounding grows with a logit's size. Under this logit, this width is less than a tenth of TOLERANCE in the score.
FAINT_LOGIT, FAINT_TIE_WIDTH = -5.0, 1e-2


class Expected(NamedTuple):
    logits: Tensor  # (B, choices, Q, C): the detector's own, and those with its borderline decisions tipped
    boxes: Tensor  # (B, Q, 4)
    same_ranking_used: bool  # a graph's ranking replaced a different one


@torch.no_grad()
def expected_output(detector: Detector, images: Tensor, rankings: Sequence[Ranking], tolerance: float) -> Expected:
    """The detector's output, under any of `rankings` that differs from its own only by near-ties."""
    with _Following(rankings, tolerance) as following:
        outputs = detector.outputs_within(images.to(input_device(detector)), tolerance)
    logits = torch.stack([output.pred_logits for output in outputs], dim=1)
    return Expected(logits.cpu(), outputs[0].pred_boxes.cpu(), following.has_differed)


class _Following(TorchFunctionMode):
    """Makes each `topk` of (B, tokens) scores give a graph's ranking of them instead, if that is sound."""

    def __init__(self, rankings: Sequence[Ranking], tolerance: float) -> None:
        super().__init__()
        self.rankings, self.tolerance = rankings, tolerance
        self.has_differed = False

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].ndim != 2:
            return result
        scores = args[0]
        for ranking in self.rankings:
            if self._is_sound(ranking, scores.cpu(), result.values.cpu()):
                chosen = ranking.chosen.to(result.indices)
                self.has_differed |= not torch.equal(chosen, result.indices)
                return type(result)((scores.gather(1, chosen), chosen))
        return result

    def _is_sound(self, ranking: Ranking, scores: Tensor, best: Tensor) -> bool:
        """Whether its scores match ours, and each of its tokens has the score that we expect at that rank."""
        if ranking.scores.shape != scores.shape or ranking.chosen.shape != best.shape:
            return False
        pairs = ((ranking.scores, scores), (scores.gather(1, ranking.chosen), best))
        faint = max(self.tolerance, FAINT_TIE_WIDTH)
        return all(((a - b).abs() <= torch.where(b < FAINT_LOGIT, faint, self.tolerance)).all() for a, b in pairs)


@dataclass(frozen=True)
class Parity:
    """The largest differences between paired queries. They are infinite for outputs that cannot be paired."""

    score_error: float  # after the sigmoid
    box_error: float  # in 0..1 of the image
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
    """The score error and the box error of each image. An added background must score 0."""
    allowed = F.pad(expected.logits.sigmoid(), (added_columns, 0))
    fits = logits.shape == allowed[:, 0].shape and boxes.shape == expected.boxes.shape
    if not fits or any(part.isnan().any() for part in (logits, boxes, allowed, expected.boxes)):
        return [(math.inf, math.inf)]
    return [_paired(*image) for image in zip(logits.sigmoid(), boxes, allowed, expected.boxes, strict=True)]


def _paired(scores: Tensor, boxes: Tensor, allowed_scores: Tensor, expected_boxes: Tensor) -> tuple[float, float]:
    """Pairs the queries one to one. Each of `scores` (Q, C) may be any of `allowed_scores` (choices, Q, C)."""
    box_errors = torch.cdist(boxes, expected_boxes, p=math.inf).nan_to_num()  # (Q, Q)
    score_errors = torch.zeros_like(box_errors)
    for column, allowed in zip(scores.T, allowed_scores.permute(2, 0, 1), strict=True):
        score_errors = score_errors.maximum((column[:, None] - allowed[:, None]).abs().amin(0))
    pairs = linear_sum_assignment(score_errors.maximum(box_errors).numpy())
    return score_errors[pairs].max().item(), box_errors[pairs].max().item()
