"""Images that must stay on one side of a split: copies of one photo, and the frames of one clip."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from dino_extend.data.groups.clips import find_clips
from dino_extend.data.groups.copies import Copies
from dino_extend.data.groups.thumbnails import read_thumbnails

__all__ = ["SimilarImages", "group_images"]

STRETCHES = 5  # at least, of a clip that is cut


def group_images(paths: Iterable[str | Path]) -> np.ndarray:
    """(images,) a group id from 0 for each. Splits and folds that keep each group whole measure on unseen images.

    A clip that is more than half of the images is cut into stretches, or nothing could be held out.
    """
    return SimilarImages(paths).groups()


class SimilarImages:
    """Reads every image once. One that cannot be read is like no other."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.paths = list(map(str, paths))
        self._thumbnails, self.readable = read_thumbnails(self.paths)
        self._copies = Copies(self.paths, self._thumbnails)
        self._clips = find_clips(self.paths, self._thumbnails, np.flatnonzero(self.readable))

    def groups(self, longest_clip: int | None = None, *, cuts_all: bool = False) -> np.ndarray:
        """As `group_images`. A clip of more than `longest_clip` frames, or with `cuts_all` any, is cut."""
        longest = max(1, len(self.paths) // 2 if longest_clip is None else longest_clip)
        joined = DisjointSet(range(len(self.paths)))
        for image, other in self._copy_pairs:
            joined.merge(image, other)
        for clip in self._clips:
            frames = len(clip.frames)
            count = 1 if frames <= longest and not cuts_all else max(STRETCHES, math.ceil(frames / longest))
            for first, *rest in (stretch.tolist() for stretch in clip.stretches(count)):
                for frame in rest:
                    joined.merge(first, frame)
        ids: dict[int, int] = {}
        return np.array([ids.setdefault(joined[index], len(ids)) for index in range(len(self.paths))], np.int64)

    def leaks(self, held_out: np.ndarray, seen: np.ndarray) -> dict[int, int]:
        """For each `held_out` image that is a copy or a neighbouring frame of a `seen` one, the index of that one.

        Both are (images,) bool.
        """
        found: dict[int, int] = {}
        by_path = {self.paths[index]: index for index in np.flatnonzero(seen).tolist()}
        for image in np.flatnonzero(held_out).tolist():
            if self.paths[image] in by_path:
                found[image] = by_path[self.paths[image]]
        images, others = (np.flatnonzero(side & self.readable) for side in (held_out, seen))
        for image, other in self._copies.candidates(images, others):
            if image not in found and self._copies.are_copies(image, other):
                found[image] = other
        return dict(sorted((self._next_to(held_out, seen) | found).items()))

    def separate(
        self, held_out: np.ndarray, always_trained: np.ndarray | bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """(images,) bool: those to train on, and those of `held_out` to measure on.

        Where a clip was cut, the frames next to the cut are in neither, unless they are `always_trained`.
        """
        trained, measured = ~held_out, held_out.copy()
        trained[list(self._next_to(trained, held_out))] = False
        trained |= always_trained
        measured[list(self.leaks(held_out, trained))] = False
        return (trained, measured) if measured.any() else (np.ones_like(held_out), measured)

    def _next_to(self, images: np.ndarray, others: np.ndarray) -> dict[int, int]:
        return {image: other for image, other in self._near_frames if images[image] and others[other]}

    @cached_property
    def _near_frames(self) -> list[tuple[int, int]]:
        """In both orders."""
        pairs = (pair for clip in self._clips for pair in clip.near_frames(self._thumbnails))
        return [either for pair in pairs for either in (pair, pair[::-1])]

    @cached_property
    def _copy_pairs(self) -> list[tuple[int, int]]:
        """Not within a clip, where slow motion would chain every frame to the next and undo the cuts."""
        clip_of = {frame: number for number, clip in enumerate(self._clips) for frame in clip.frames.tolist()}
        images, joined, tried = np.flatnonzero(self.readable), DisjointSet(range(len(self.paths))), set()
        pairs = []
        for image, other in self._copies.candidates(images, images):
            if (other, image) in tried or joined.connected(image, other):
                continue
            tried.add((image, other))
            in_one_clip = image in clip_of and clip_of[image] == clip_of.get(other)
            # Here a shared name is enough, since joining two unrelated photos does no harm.
            if self._copies.share_an_upload(image, other) or (
                not in_one_clip and self._copies.are_copies(image, other)
            ):
                joined.merge(image, other)
                pairs.append((image, other))
        return pairs
