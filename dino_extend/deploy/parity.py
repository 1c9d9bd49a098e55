"""Whether an ONNX graph's outputs match a detector's, whatever the order of the queries."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from dino_extend.core.boxes import NMS_IOU, PENALTY, iou, soft_nms
from dino_extend.deploy.metadata import OUTPUTS, read_metadata
from dino_extend.deploy.onnx_runtime import Ranking, Session
from dino_extend.models import Detector
from dino_extend.models.dino.decoder import Proposals, QueryHead
from dino_extend.models.dino.detector import Branch

if TYPE_CHECKING:
    from onnx import ModelProto


TOLERANCE = 1e-3


class Expected(NamedTuple):
    logits: Tensor  # (B, Q, C)
    other_logits: Tensor  # the same, but with every borderline NMS decision reversed
    boxes: Tensor  # (B, Q, 4)
    same_ranking_used: bool  # a graph's ranking replaced a different one


@torch.no_grad()
def expected_output(detector: Detector, images: Tensor, rankings: Sequence[Ranking], tolerance: float) -> Expected:
    """The detector's output, under any of `rankings` that differs from its own only by near-ties."""
    adopted: list[Ranking] = []
    reversals: list[Tensor] = []
    with ExitStack() as changes:
        for head in (module for module in detector.modules() if isinstance(module, QueryHead)):
            changes.enter_context(_following(head.proposals, rankings, tolerance, adopted))
        for branch in (module for module in detector.modules() if isinstance(module, Branch)):
            changes.enter_context(
                branch.register_forward_hook(lambda _, __, out: reversals.append(_reversal(out.matching, tolerance)))
            )
        logits, boxes = detector(images.to(next(detector.parameters()).device))
    other_logits, start = logits.clone(), detector.query_sets[0].size
    for query_set, reversal in zip(detector.query_sets[1:], reversals, strict=True):
        other_logits[:, start : start + query_set.size, list(query_set.columns)] += reversal
        start += query_set.size
    return Expected(logits.cpu(), other_logits.cpu(), boxes.cpu(), bool(adopted))


@contextmanager
def _following(
    proposals: Proposals, rankings: Sequence[Ranking], tolerance: float, adopted: list[Ranking]
) -> Iterator[None]:
    own_rank = proposals.rank

    def rank(tokens: Tensor, count: int) -> Tensor:
        own = own_rank(tokens, count)
        scores = proposals.class_head(proposals.features(tokens)).amax(-1).cpu()
        ranking = next((each for each in rankings if _is_sound(each, scores, count, tolerance)), None)
        if ranking is None:
            return own
        theirs = ranking.chosen[:, torch.arange(count) % ranking.chosen.shape[1]].to(own)  # few tokens are repeated
        if not torch.equal(theirs, own):
            adopted.append(ranking)
        return theirs

    vars(proposals)["rank"] = rank
    try:
        yield
    finally:
        del vars(proposals)["rank"]


def _is_sound(ranking: Ranking, scores: Tensor, count: int, tolerance: float) -> bool:
    """Whether its scores match ours, and each of its tokens has the score that we expect at that rank."""
    best = scores.topk(min(count, scores.shape[1])).values
    if ranking.scores.shape != scores.shape or ranking.chosen.shape != best.shape:
        return False
    errors = (ranking.scores - scores, scores.gather(1, ranking.chosen) - best)
    return all(error.abs().max() <= tolerance for error in errors)


def _reversal(stages: Sequence[Tensor], margin: float) -> Tensor:
    """(B, Q, C) the change in a branch's logits if every NMS decision within `margin` is reversed."""
    logits, boxes = (each[-1] for each in stages)
    overlap = iou(boxes[:, :, None], boxes[:, None]).mul(1 - torch.eye(boxes.shape[1]).to(boxes))[..., None]
    lead = logits[:, None] - logits[:, :, None]  # (B, Q, Q, C), of the other query
    surely, possibly = (((overlap > NMS_IOU + slack) & (lead > slack)).any(2) for slack in (margin, -margin))
    suppressed = soft_nms(logits, boxes) < logits
    return torch.where(suppressed, PENALTY, -PENALTY) * (possibly & ~surely)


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
    allowed = F.pad(torch.stack([expected.logits, expected.other_logits], 1).sigmoid(), (added_columns, 0))
    fits = logits.shape == allowed[:, 0].shape and boxes.shape == expected.boxes.shape
    if not fits or any(part.isnan().any() for part in (logits, boxes, allowed, expected.boxes)):
        return [(math.inf, math.inf)]
    return [_paired(*image) for image in zip(logits.sigmoid(), boxes, allowed, expected.boxes, strict=True)]


def _paired(scores: Tensor, boxes: Tensor, allowed_scores: Tensor, expected_boxes: Tensor) -> tuple[float, float]:
    """Pairs the queries one to one. Each of `scores` (Q, C) may be either of `allowed_scores` (2, Q, C)."""
    box_errors = torch.cdist(boxes, expected_boxes, p=math.inf).nan_to_num()  # (Q, Q)
    score_errors = torch.zeros_like(box_errors)
    for column, allowed in zip(scores.T, allowed_scores.permute(2, 0, 1), strict=True):
        score_errors = score_errors.maximum((column[:, None] - allowed[:, None]).abs().amin(0))
    pairs = linear_sum_assignment(score_errors.maximum(box_errors).numpy())
    return score_errors[pairs].max().item(), box_errors[pairs].max().item()
