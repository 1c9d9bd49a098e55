"""PyTorch's answer, with the near-ties that another runtime may settle the other way.

Two steps of the detector turn a rounding error into a large difference: the ranking of the proposals, and an exact
branch's rule for duplicates.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from dino_extend.deploy.session import Ranking
from dino_extend.model import Detector
from dino_extend.model.duplicates import DUPLICATE_IOU, PENALTY, lower_duplicates
from dino_extend.model.head import QueryHead
from dino_extend.model.overlap import iou
from dino_extend.model.proposals import Proposals


class Expected(NamedTuple):
    logits: Tensor  # (B, Q, C)
    other_logits: Tensor  # the same, but with every close call of the duplicate rule reversed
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
        for branch in detector.branches:
            changes.enter_context(
                branch.register_forward_hook(lambda _, __, out: reversals.append(_reversal(out.matching, tolerance)))
            )
        logits, boxes = detector(images.to(next(detector.parameters()).device))
    other_logits, start = logits.clone(), detector.architecture.num_queries
    for shape, reversal in zip(detector.architecture.branches, reversals, strict=True):
        other_logits[:, start : start + shape.num_queries, list(shape.rows)] += reversal
        start += shape.num_queries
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
    """Whether it saw our scores, and has in every place a token that we score as the right one."""
    best = scores.topk(min(count, scores.shape[1])).values
    if ranking.scores.shape != scores.shape or ranking.chosen.shape != best.shape:
        return False
    errors = (ranking.scores - scores, scores.gather(1, ranking.chosen) - best)
    return all(error.abs().max() <= tolerance for error in errors)


def _reversal(stages: Sequence[Tensor], margin: float) -> Tensor:
    """(B, Q, C) what a branch's logits gain if the duplicate rule goes the other way wherever it is in doubt."""
    logits, boxes = (each[-1] for each in stages)
    overlap = iou(boxes[:, :, None], boxes[:, None]).mul(1 - torch.eye(boxes.shape[1]).to(boxes))[..., None]
    lead = logits[:, None] - logits[:, :, None]  # (B, Q, Q, C), of the other query
    surely, possibly = (((overlap > DUPLICATE_IOU + slack) & (lead > slack)).any(2) for slack in (margin, -margin))
    lowered = lower_duplicates(logits, boxes) < logits
    return torch.where(lowered, PENALTY, -PENALTY) * (possibly & ~surely)
