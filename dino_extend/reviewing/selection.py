"""Which unlabelled images to label next: a random sample, without empty scenes and look-alikes.

Choosing the most doubtful and most unusual images teaches no more than that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.reviewing.probes import detect

MIN_SCORE = 0.1  # or the hundreds of boxes of plain background would add up to doubt
LOOK_ALIKE = 0.98  # the cosine similarity of two embeddings, from which the second image adds little


class Candidate(NamedTuple):
    doubt: float  # about the number of detections that could go either way
    embedding: np.ndarray  # a unit vector of its likeliest objects


@torch.no_grad()
def describe(add_on: AccurateAddOn, features: Features, shifts: Mapping[int, float]) -> Candidate:
    """`shifts` make 0.5 each class's threshold."""
    scores = detect(add_on, features, (1, 1)).shifted(shifts).above(MIN_SCORE).scores
    weights = add_on.probe(features)[0].amax(1).softmax(0)
    embedding = F.normalize(weights @ features.descriptors[0].float(), dim=0)
    return Candidate(float((4 * scores * (1 - scores)).sum()), embedding.cpu().numpy().copy())


def choose(candidates: Sequence[Candidate], count: int) -> list[int]:
    """The most doubtful first. Empty scenes and look-alikes only make up the number."""
    order = np.random.default_rng(0).permutation(len(candidates)).tolist()
    order.sort(key=lambda at: candidates[at].doubt == 0)
    chosen: list[int] = []
    for at in order:
        if len(chosen) == count:
            break
        if all(candidates[at].embedding @ candidates[other].embedding < LOOK_ALIKE for other in chosen):
            chosen.append(at)
    rest = [at for at in order if at not in chosen][: count - len(chosen)]
    return [at for part in (chosen, rest) for at in sorted(part, key=lambda at: -candidates[at].doubt)]
