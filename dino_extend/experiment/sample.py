"""A small, repeatable choice of pictures that shows as many of the categories as it can."""

from collections.abc import Sequence
from itertools import chain, zip_longest

import numpy as np

from dino_extend.experiment.alignment import Aligned

SAMPLE_SIZE = 16


def choose_sample(sources: Sequence[Aligned], new_rows: Sequence[int]) -> list[tuple[int, int]]:
    """(source, picture) indices. The categories take turns: old before new, and earlier sources first."""
    queues = []
    for number, aligned in enumerate(sources):
        boxes = aligned.boxes
        readable = aligned.source.files.signatures[boxes.pictures] > 0
        boxes = boxes.select(readable & ~boxes.crowd)
        counts = np.bincount(boxes.categories)
        commonest = np.argsort(-counts, kind="stable")[: min(SAMPLE_SIZE, np.count_nonzero(counts))]
        for category in commonest:
            pictures = _spread(np.unique(boxes.pictures[boxes.categories == category]))
            queues.append((aligned.rows[category] in new_rows, [(number, picture) for picture in pictures]))
    turns = chain.from_iterable(zip_longest(*(queue for _, queue in sorted(queues, key=lambda item: item[0]))))
    return list(dict.fromkeys(filter(None, turns)))[:SAMPLE_SIZE]


def _spread(pictures: np.ndarray) -> list[int]:
    """Neighbours in a data set are often frames of one scene."""
    return np.random.default_rng(0).permutation(pictures)[:SAMPLE_SIZE].tolist()
