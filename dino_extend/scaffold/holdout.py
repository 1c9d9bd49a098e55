"""A validation set for a dataset that has none: a seeded, stratified choice of whole groups of its training images."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csc_array

from dino_extend.core.classes import name_key
from dino_extend.core.findings import Findings, counted
from dino_extend.data.groups import SimilarImages
from dino_extend.data.source import Source
from dino_extend.scaffold.parts import SPLIT, Part, Splits

SHARE = 0.2
MIN_IMAGES = 5
MAX_HELD_OUT = 500  # about; more would only slow each epoch's validation
SEED = 0


def with_validation(splits: Splits, findings: Findings) -> Splits:
    """Unchanged if it has one, or if too few distinct images with boxes can be spared."""
    parts = splits["train"]
    if "val" in splits or sum(part.kept.sum() for part in parts) < MIN_IMAGES:
        return splits
    trained, held_out = _hold_out([part.source for part in parts])
    if not held_out.any():
        return splits
    train, val = [], []
    for part, ours, gap in zip(parts, _by_part(held_out, parts), _by_part(~trained & ~held_out, parts), strict=True):
        if ours.any():
            listed = part.new_list("val", ours)
            val.append(part.only(ours, listed))
            part = part.without(ours, listed)
        train.append(part.without(gap, part.new_list("gap", gap)) if gap.any() else part)
    message = (
        f"There is no validation set, so {held_out.sum():,} of the {len(held_out):,} training images are held out."
    )
    if between := (~trained & ~held_out).sum():
        message += f" {counted(between, 'video frame')} next to them will be neither trained nor validated on."
    findings.note(SPLIT, message)
    return splits | {"train": [part for part in train if part.kept.any()], "val": val}


def _by_part(images: np.ndarray, parts: Sequence[Part]) -> list[np.ndarray]:
    """From a mask over the parts' images end to end, one over the whole source of each."""
    masks = [part.kept.copy() for part in parts]
    for mask, own in zip(masks, np.split(images, np.cumsum([mask.sum() for mask in masks])[:-1]), strict=True):
        mask[mask.copy()] = own
    return masks


def _hold_out(sources: Sequence[Source]) -> tuple[np.ndarray, np.ndarray]:
    """(images,) bool: those to train on, and those to validate on."""
    similar = SimilarImages(path for source in sources for path in source.files.paths)
    shows, count = _classes_shown(sources), len(similar.paths)
    share, is_common = min(SHARE, MAX_HELD_OUT / count), shows.sum(0)[:-1] >= MIN_IMAGES
    longest = min(count // 2, 2 * MAX_HELD_OUT)
    held_out = _stratified(shows, similar.groups(longest), similar.readable, share)
    if ((held_out @ shows)[:-1] == 0)[is_common].any():  # a class may be in one clip alone
        held_out = _stratified(shows, similar.groups(longest, cuts_all=True), similar.readable, share)
    trained, held_out = similar.separate(held_out)
    return (trained, held_out) if (held_out @ shows)[:-1].any() else (np.ones(count, bool), np.zeros(count, bool))


def _classes_shown(sources: Sequence[Source]) -> csc_array:
    """(images, classes + 1) with a 1 where an image has a box of a class. The last column is for those with none."""
    columns: dict[str, int] = {}
    pairs, count = set[tuple[int, int]](), 0
    for annotations in (source.annotations for source in sources):
        own = [columns.setdefault(name_key(category.name), len(columns)) for category in annotations.categories]
        boxes = annotations.boxes.select(~annotations.boxes.crowd)
        pairs.update(zip((count + boxes.images).tolist(), np.array(own, int)[boxes.categories].tolist(), strict=True))
        count += len(annotations.images)
    pairs.update((image, len(columns)) for image in set(range(count)) - {image for image, _ in pairs})
    return csc_array((np.ones(len(pairs), int), tuple(np.array(list(pairs)).T)), shape=(count, len(columns) + 1))


def _stratified(shows: csc_array, groups: np.ndarray, readable: np.ndarray, share: float) -> np.ndarray:
    """(images,) bool. The rarest class takes its share first. Each gets some if it can, and keeps at least half."""
    counts = (csc_array((np.ones_like(groups), (groups, np.arange(len(groups))))) @ shows).tocsr()  # of each group
    totals, by_class = shows.sum(0), counts.tocsc()
    turns = np.random.default_rng(SEED).permutation(counts.shape[0])
    is_free, held_out, taken = np.bincount(groups, ~readable) == 0, [], np.zeros_like(totals)
    for column in np.argsort(totals, kind="stable").tolist():
        wanted, span = max(1, round(share * totals[column])), slice(*by_class.indptr[column : column + 2])
        showing, sizes = by_class.indices[span], by_class.data[span]
        order = np.lexsort([turns[showing], np.maximum(sizes, wanted)])  # one that is too large comes last
        for group, size in zip(showing[order].tolist(), sizes[order].tolist(), strict=True):
            if not is_free[group] or (taken[column] and taken[column] + size / 2 > wanted):
                continue
            if ((after := taken + counts[[group]].toarray()[0]) <= totals // 2).all():
                is_free[group], taken = False, after
                held_out.append(group)
    return np.isin(groups, held_out)
