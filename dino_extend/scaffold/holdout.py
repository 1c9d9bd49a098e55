"""A validation set for a dataset that has none: a seeded, stratified part of its training images."""

import numpy as np

from dino_extend.data.source import Source

SHARE = 0.2
MIN_IMAGES = 5
MAX_HELD_OUT = 500  # about; more would only slow each epoch's validation
SEED = 0


def hold_out(source: Source) -> dict[str, list[int]]:
    """By role, the indices of the images of `source`. Empty if there are too few to spare any with a box.

    The rarest class takes its share first. Each gets at least one image if it can, and keeps at least half of them.
    """
    annotations, count = source.annotations, len(source.annotations.images)
    if count < MIN_IMAGES:
        return {}
    boxes, share = annotations.boxes.select(~annotations.boxes.crowd), min(SHARE, MAX_HELD_OUT / count)
    shows = np.zeros((count, len(annotations.categories) + 1), bool)  # the last column is for images without boxes
    shows[boxes.images, boxes.categories] = True
    shows[:, -1] = ~shows.any(1)
    totals = shows.sum(0)
    order = np.random.default_rng(SEED).permutation(_distinct_images(source))
    held, taken = np.zeros(count, bool), np.zeros_like(totals)
    for group in np.argsort(totals, kind="stable"):
        for image in order[shows[order, group]]:
            if taken[group] >= max(1, round(share * totals[group])):
                break
            if not held[image] and (taken + shows[image] <= totals // 2).all():
                held[image], taken = True, taken + shows[image]
    return {"train": np.flatnonzero(~held).tolist(), "val": np.flatnonzero(held).tolist()} if taken[:-1].any() else {}


def _distinct_images(source: Source) -> np.ndarray:
    """Those that are readable and have no copy, which would stay in training and inflate the metrics."""
    signatures, firsts, counts = np.unique(source.files.signatures, return_index=True, return_counts=True)
    return np.sort(firsts[(signatures != 0) & (counts == 1)])
