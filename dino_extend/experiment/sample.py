"""A small, repeatable choice of pictures that shows as many of the categories as it can."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np

from dino_extend.experiment.alignment import Aligned

SAMPLE_SIZE = 16
_VALIDATION_SHARE = 3  # pictures a category, which leaves most of the sample to the training sources


def choose_sample(sources: Sequence[Aligned], new_rows: Sequence[int]) -> list[tuple[int, int]]:
    """(source, picture) indices. The categories take turns: old before new, and earlier sources first."""
    trains = any(aligned.source.is_trained_on for aligned in sources)
    origins = [aligned.source.annotations.origin for aligned in sources]
    old: list[list[tuple[int, int]]] = []
    new: list[list[tuple[int, int]]] = []
    for number, aligned in enumerate(sources):
        if origins[number] in origins[:number]:
            continue
        decides = aligned.source.is_trained_on or not trains
        for category, pictures in _pictures_by_category(aligned):
            queue = [(number, picture) for picture in pictures]
            if aligned.rows[category] not in new_rows:
                old.append(queue if decides else queue[:_VALIDATION_SHARE])
            elif decides:
                new.append(queue)
    turns = chain.from_iterable(zip_longest(*old, *new))
    return list(dict.fromkeys(filter(None, turns)))[:SAMPLE_SIZE]


def _pictures_by_category(aligned: Aligned) -> Iterator[tuple[int, list[int]]]:
    """Readable pictures of each of the commonest categories, shuffled since neighbours are often of one scene."""
    readable = aligned.source.files.signatures[aligned.boxes.pictures] > 0
    boxes = aligned.boxes.select(readable & ~aligned.boxes.crowd)
    counts = np.bincount(boxes.categories)
    for category in np.argsort(-counts, kind="stable")[: min(SAMPLE_SIZE, np.count_nonzero(counts))].tolist():
        pictures = np.unique(boxes.pictures[boxes.categories == category])
        yield category, np.random.default_rng(category).permutation(pictures)[:SAMPLE_SIZE].tolist()
