"""Joins the datasets that `add` or `review` was given, and chooses what measures the result."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dino_extend.core.classes import name_key
from dino_extend.core.findings import Findings
from dino_extend.data.identity import file_digest
from dino_extend.scaffold.holdout import MIN_IMAGES, with_validation
from dino_extend.scaffold.parts import Part, Splits

MIN_TO_HOLD_OUT = 50  # images; a fifth of fewer would measure little, and be missed in training


def join_datasets(datasets: Sequence[Splits], findings: Findings) -> Splits:
    """An image that several datasets label for the same classes keeps the labels of the last."""
    joined: Splits = {}
    later: dict[str, set[str]] = defaultdict(set)  # by digest, the classes that later datasets label it for
    for number, splits in reversed(list(enumerate(datasets))):
        classes, own = _classes(part for parts in splits.values() for part in parts), set[str]()
        for role, parts in splits.items():
            for part in reversed(parts):
                digests = [file_digest(Path(path)) for path in part.whole.files.paths] if len(datasets) > 1 else []
                own.update(digest for digest, is_kept in zip(digests, part.kept, strict=False) if is_kept)
                pairs = zip(digests, _shown_classes(part), strict=False)
                repeated = np.array([bool(later[one] & classes) and shown <= later[one] for one, shown in pairs], bool)
                if repeated.any():
                    part = part.without(repeated, part.new_list("replaced", repeated))
                if part.kept.any():
                    joined.setdefault(role, []).insert(0, replace(part, dataset=number))
        for digest in own:
            later[digest] |= classes
    return _with_enough_validation(joined, findings)


def count_images(parts: Iterable[Part]) -> int:
    return sum(int(part.kept.sum()) for part in parts)


def _classes(parts: Iterable[Part]) -> set[str]:
    return {name_key(name) for part in parts for name in part.labelled_classes()}


def _shown_classes(part: Part) -> list[set[str]]:
    """For each image of its whole source."""
    annotations, shown = part.whole.annotations, [set[str]() for _ in part.kept]
    for image, category in zip(annotations.boxes.images.tolist(), annotations.boxes.categories.tolist(), strict=True):
        shown[image].add(name_key(annotations.categories[category].name))
    return shown


def _with_enough_validation(splits: Splits, findings: Findings) -> Splits:
    """A result without "val" is to be cross-validated. A stated split is never trained on."""
    train, val = splits.get("train", []), splits.get("val", [])
    if count_images(train) < MIN_TO_HOLD_OUT and count_images(val) < MIN_IMAGES:  # too few to calibrate on
        unused = [*splits.get("test", []), *val]
        return {role: parts for role, parts in (("train", train), ("test", unused)) if parts}
    if not val:
        return with_validation(splits, findings)
    measured, validated = _classes(val), {part.dataset for part in val}
    is_further = [part.dataset not in validated and not _classes([part]) <= measured for part in train]
    if not any(is_further):
        return splits
    further = with_validation({"train": [part for part, own in zip(train, is_further, strict=True) if own]}, findings)
    others = [part for part, own in zip(train, is_further, strict=True) if not own]
    return splits | {"train": [*others, *further["train"]], "val": [*val, *further.get("val", [])]}
