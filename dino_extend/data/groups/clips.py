"""Runs of video frames: files that are numbered in turn, each of which looks like the one before."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from dino_extend.data.groups.copies import original_name
from dino_extend.data.groups.thumbnails import unit_vectors

_MIN_FRAMES = 5
_SAME_SHOT = 0.6  # correlation
_NEAR_DUPLICATE = 0.8  # correlation
_NEAR_STEPS = 2  # to either side
_MAX_STEP_SHARE = 0.6  # of the change between distant frames
_LOOK_AHEAD = 6  # files, so that a flash, another camera or an augmented version does not end a clip
_SPLIT_WORDS = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?")
_VIDEO_WORDS = re.compile(r"frame|[_.-](mp4|mov|avi|mkv)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # image indices, in the order of their names
    times: np.ndarray  # the number in each name that counts the frames; versions of one frame share it

    @property
    def moments(self) -> np.ndarray:
        """(frames,) the rank of each one's time."""
        return np.concatenate([[0], np.cumsum(np.diff(self.times) != 0)])

    def stretches(self, count: int) -> list[np.ndarray]:
        numbers = self.moments * count // (self.moments[-1] + 1)
        return np.split(self.frames, np.flatnonzero(np.diff(numbers)) + 1)

    def near_frames(self, thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
        """The pairs that are close both in time and in looks, with the closest last."""
        steps = abs(np.diff(self.times))
        reach, vectors = _NEAR_STEPS * np.median(steps[steps > 0]), unit_vectors(thumbnails[self.frames])
        for lag in range(_LOOK_AHEAD, 0, -1):
            near = (_correlations(vectors, lag) >= _NEAR_DUPLICATE) & (
                abs(self.times[lag:] - self.times[:-lag]) <= reach
            )
            yield from zip(self.frames[:-lag][near].tolist(), self.frames[lag:][near].tolist(), strict=True)


def find_clips(paths: Sequence[str], thumbnails: np.ndarray, images: np.ndarray) -> list[Clip]:
    """Among the indices `images`."""
    runs = (run for series in _numbered_series(paths, images) for run in _similar_runs(series, thumbnails))
    return [run for run in runs if _is_video(run, thumbnails, PurePath(paths[run.frames[0]]).name)]


def _numbered_series(paths: Sequence[str], images: np.ndarray) -> Iterator[Clip]:
    """Files whose names differ only in their numbers. A series may be dealt out to the folders of the splits."""
    by_pattern = defaultdict(list)
    for index in images.tolist():
        pieces = re.split(r"(\d{1,18})", original_name(paths[index]))
        folder = _SPLIT_WORDS.sub("", str(PurePath(paths[index]).parent).lower())
        if len(pieces) > 1:
            by_pattern[folder, *pieces[::2]].append((list(map(int, pieces[1::2])), paths[index], index))
    for files in by_pattern.values():
        if len(files) >= _MIN_FRAMES:
            numbers, _, indices = zip(*sorted(files), strict=True)
            times = max(np.array(numbers).T[::-1], key=lambda column: len(np.unique(column)))
            yield Clip(np.array(indices), times)


def _similar_runs(series: Clip, thumbnails: np.ndarray) -> Iterator[Clip]:
    vectors, runs = unit_vectors(thumbnails[series.frames]), DisjointSet(range(len(series.frames)))
    for lag in range(1, _LOOK_AHEAD + 1):
        for position in np.flatnonzero(_correlations(vectors, lag) >= _SAME_SHOT).tolist():
            runs.merge(position, position + lag)
    long_runs = (sorted(run) for run in runs.subsets() if len(run) >= _MIN_FRAMES)
    return (Clip(series.frames[run], series.times[run]) for run in long_runs)


def _is_video(run: Clip, thumbnails: np.ndarray, name: str) -> bool:
    """Separate photos from a fixed camera are alike too, but no more so for being numbered in turn."""
    vectors = unit_vectors(thumbnails[run.frames[np.unique(run.moments, return_index=True)[1]]])
    if len(vectors) < _MIN_FRAMES:
        return False
    step, distant = (np.median(1 - _correlations(vectors, lag)) for lag in (1, len(vectors) // 2 + 1))
    return bool(step < _MAX_STEP_SHARE * distant or _VIDEO_WORDS.search(name))


def _correlations(vectors: np.ndarray, lag: int) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors[:-lag], vectors[lag:])
