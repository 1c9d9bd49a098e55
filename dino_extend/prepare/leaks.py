"""Keeping the images that measure a model apart from those that it trains on, copies and video frames included."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from dino_extend.core.findings import Findings, counted
from dino_extend.data.groups import SimilarImages
from dino_extend.data.identity import short_digests
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import Aligned, join_images
from dino_extend.spec import Spec
from dino_extend.spec.values import keeps_old_classes

MAX_HELD_OUT = 100
_ROLE_NAMES = {"val": "validation", "test": "evaluation"}


@dataclass(frozen=True)
class Split:
    trained: np.ndarray  # indices into the images of the training and replay sources
    held_out: np.ndarray  # likewise: the replay images that check the result
    validated: np.ndarray  # indices into the images of the validation sources
    leaked: list[Path]  # their other images
    measures_seen: bool  # every validation image is a leak

    def validation_images(self, aligned: Sequence[Aligned], num_classes: int) -> ImageSet | None:
        parts = [part for part in aligned if part.source.role == "val"]
        return join_images(parts, num_classes).select(self.validated) if parts else None


class _Pool:
    """The images of some sources, end to end. Masks and indices are over all of them."""

    def __init__(self, sources: Sequence[Source], learnt: Collection[str] = ()) -> None:
        self.sources, self.learnt = sources, learnt
        self.paths = [path for source in sources for path in source.files.paths]
        self.owners = np.arange(len(sources)).repeat([len(source.files.paths) for source in sources])

    def of(self, *roles: str) -> np.ndarray:
        return np.array([source.role in roles for source in self.sources], bool)[self.owners]

    @cached_property
    def similar(self) -> SimilarImages:
        return SimilarImages(self.paths)

    def leaks(self, held: np.ndarray, seen: np.ndarray) -> dict[int, int]:
        return self.similar.leaks(held, seen) if held.any() and seen.any() else {}

    def learnt_before(self, held: np.ndarray) -> dict[int, int]:
        indices = np.flatnonzero(held).tolist() if self.learnt else []
        digests = short_digests([Path(self.paths[index]) for index in indices])
        return {index: index for index, digest in zip(indices, digests, strict=True) if digest in self.learnt}

    def warn(self, leaks: dict[int, int], kind: str, message: str, findings: Findings) -> None:
        """Source by source. `message` follows the number of images."""
        for number, source in enumerate(self.sources):
            pairs = [(self.paths[one], self.paths[other]) for one, other in leaks.items() if self.owners[one] == number]
            cases = (one if one == other else f"{one} is a copy or near-duplicate of {other}" for one, other in pairs)
            if pairs:
                findings.warn(kind, f"{source.annotations.origin}: {counted(len(pairs), 'image')} {message}", cases)


def split_images(
    aligned: Sequence[Aligned],
    spec: Spec,
    findings: Findings,
    learnt: Collection[str] = (),
    *,
    as_released: bool = False,
) -> Split:
    """Held-out replay images count as seen, so that no image gives evidence twice.

    `learnt` has the digests of the images that an add-on learnt from before this run.
    """
    pool = _Pool([part.source for part in aligned], learnt)
    seen, val, test = pool.of("train", "replay"), pool.of("val"), pool.of("test")
    trained, held_out = _hold_out_replay(pool, spec, as_released)
    validated, measures_seen = _without_leaks(pool, "val", val, findings)
    validated_paths = {pool.paths[index] for index in np.flatnonzero(val)}
    only_tested = test & np.array([path not in validated_paths for path in pool.paths], bool)
    if only_tested.any():
        _without_leaks(pool, "test", test, findings)
        message = "in both validation and test. Validation chooses the thresholds, so keep each in one of the two."
        pool.warn(pool.leaks(only_tested, val), "val_test_overlap", message, findings)
    leaked = [Path(pool.paths[index]) for index in np.flatnonzero(val & ~validated)]
    trained, held_out, validated = map(np.flatnonzero, (trained[seen], held_out[seen], validated[val]))
    return Split(trained, held_out, validated, leaked, measures_seen)


def unseen_images(
    measured: Sequence[Source], trained: Sequence[Source], findings: Findings
) -> tuple[np.ndarray, list[Path], bool]:
    """The indices of the images of `measured` to score, the paths of the rest, and whether any scored one is seen.

    A source that is itself a training source was chosen knowingly, and is scored whole.
    """
    pool, keys = _Pool([*measured, *trained]), {source.key for source in trained}
    tested = pool.of("test")
    chosen = tested & np.array([source.key in keys for source in pool.sources], bool)[pool.owners]
    message = "in both training and evaluation, so the metrics say nothing of unseen images."
    pool.warn({index: index for index in np.flatnonzero(chosen).tolist()}, "train_test_overlap", message, findings)
    kept, measures_seen = _without_leaks(pool, "test", tested & ~chosen, findings)
    leaked = [Path(pool.paths[index]) for index in np.flatnonzero(tested & ~chosen & ~kept)]
    return np.flatnonzero(kept | chosen), leaked, measures_seen or bool(chosen.any())


def _without_leaks(pool: _Pool, role: str, measured: np.ndarray, findings: Findings) -> tuple[np.ndarray, bool]:
    """Those to measure on, and whether they are all leaks.

    Then they all stay: thresholds, early stopping and `tune` need some images, and a run on one set is a usual check.
    """
    leaks, kept = pool.learnt_before(measured) | pool.leaks(measured, pool.of("train", "replay")), measured.copy()
    kept[list(leaks)] = False
    is_all = bool(leaks) and not kept.any()
    outcome = (
        "That is all of them, so the metrics say nothing of unseen images. Give it images that are not in the training "
        "or replay sources, or run `init` on the training data alone, which holds some out."
        if is_all
        else "They are left out of the metrics. To count them, put the images that they repeat in the exclude_list of "
        "the training or replay source."
    )
    pool.warn(leaks, f"train_{role}_overlap", f"in both training and {_ROLE_NAMES[role]}. {outcome}", findings)
    return measured if is_all else kept, is_all


def _hold_out_replay(pool: _Pool, spec: Spec, as_released: bool) -> tuple[np.ndarray, np.ndarray]:
    """The images to train on, and the replay images that check the result."""
    seen, order = pool.of("train", "replay"), _shuffled_replay(pool)
    count = min(int(spec.train.retention.replay_holdout * len(order)), MAX_HELD_OUT) if keeps_old_classes(spec) else 0
    held = np.zeros_like(seen)
    if not count:
        return seen, held
    if as_released:
        held[order[:count]] = True
        trained = seen & ~held
        held[list(pool.leaks(held, trained))] = False
        return trained, held
    # Of these images alone, since a run may resume with other validation data.
    similar = SimilarImages(pool.paths[index] for index in np.flatnonzero(seen))
    groups, is_labelled = similar.groups(longest_clip=count), pool.of("train")[seen]
    sizes, barred, chosen = np.bincount(groups), set(groups[is_labelled].tolist()), []
    for group in dict.fromkeys(groups[seen.cumsum()[order] - 1].tolist()):
        if group not in barred and sizes[group] <= count:
            chosen.append(group)
            count -= sizes[group]
    trained = seen.copy()
    trained[seen], held[seen] = similar.separate(np.isin(groups, chosen), always_trained=is_labelled)
    return trained, held


def _shuffled_replay(pool: _Pool) -> np.ndarray:
    indices = np.zeros(0, np.int64)
    for number, source in enumerate(pool.sources):
        if source.role == "replay":
            own = np.flatnonzero(pool.owners == number)
            # A folder is listed in a fixed order, but the entries of an annotation file can move between runs.
            is_folder = source.annotations.format == "none"
            by_path = np.array(list(map(os.fsencode, source.files.paths)), bytes).argsort(kind="stable")
            indices = np.append(indices, own if is_folder else own[by_path])
    return np.random.default_rng(0).permutation(indices)
