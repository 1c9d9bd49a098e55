"""Which unlabelled images would teach most: those that a probe doubts, and that are unlike each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.reviewing.probes import detect

MIN_SCORE = 0.1  # or the hundreds of boxes of plain background would add up to doubt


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
    """Each next one has the highest product of its doubt and its distance from the nearest of those before it."""
    doubts = np.array([one.doubt for one in candidates]) + 1e-3  # so that distance decides where nothing is doubted
    embeddings, distances = np.array([one.embedding for one in candidates]), np.ones(len(candidates))
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = doubts * distances
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
        distances = np.minimum(distances, 1 - embeddings @ embeddings[chosen[-1]])
    return chosen
