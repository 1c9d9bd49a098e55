"""Copies of one photo: resaved, resized, brightened, mirrored or turned, or augmented by Roboflow.

A perceptual hash only proposes candidates. Photos from a fixed camera share a hash although an object has moved, so a
candidate must also agree with the image in every place.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.fft import dct
from scipy.ndimage import gaussian_filter

from dino_extend.data.groups.thumbnails import SIDE, open_reduced, orientations, unit_vectors
from dino_extend.data.images import UnreadableImageError

_ROBOFLOW = re.compile(r"(.+?)(_[a-z]{3,4})?\.rf\.[0-9a-z]{6,}", re.IGNORECASE)  # NAME_jpg.rf.HASH

_FREQUENCIES = 8
_HASH_DISTANCE = 0.15
_CANDIDATES = 4  # for each image, which keeps the work linear where a fixed camera makes every image one
_DETAIL_SIDE = 192
_AUGMENTED_CORRELATION = 0.75  # crops and tilts of a photo nearly all pass this, and a tenth of unrelated photos

# The most that copies differ in any place, in levels of 255. A chess piece that was swapped for another gives 30.
_RESAVED_TOLERANCE = 14
_RESIZED_TOLERANCE = 22
_FLAT_TOLERANCE = 6
_THUMBNAIL_TOLERANCE = 28
_COLOUR_TOLERANCE = 48  # JPEG keeps colour far worse than brightness

_MAX_GAIN = 1.6
_MAX_OFFSET = 64
_BURNT = 200
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def original_name(path: str) -> str:
    """The file's stem, without what Roboflow adds to each version of a photo."""
    stem = PurePath(path).stem
    return match[1] if (match := _ROBOFLOW.match(stem)) else stem


class Copies:
    """Images are known by their index in `paths`."""

    def __init__(self, paths: Sequence[str], thumbnails: np.ndarray) -> None:
        self._paths, self._thumbnails = paths, thumbnails
        self._detail = lru_cache(maxsize=512)(self._read_detail)

    def candidates(self, images: np.ndarray, others: np.ndarray) -> Iterator[tuple[int, int]]:
        """Pairs of one of `images` and one of `others` that may be copies, each image's likeliest first."""
        if not len(images) or not len(others):
            return
        # Equal hashes would crowd every other candidate out of each other's lists.
        hashes, firsts = np.unique(self._hashes[others], axis=0, return_index=True)
        by_name = defaultdict(list)
        for other in others.tolist():
            by_name[self._uploads[other]].append(other)
        for image, found in zip(images.tolist(), _nearest(self._hashes[images], hashes), strict=True):
            versions = by_name[self._uploads[image]] if self._uploads[image] else []
            likely = dict.fromkeys([*others[firsts[found]].tolist(), *versions[: 4 * _CANDIDATES]])
            yield from ((image, other) for other in likely if other != image)

    def share_an_upload(self, first: int, second: int) -> bool:
        """Whether Roboflow made both from files of one name. Unrelated photos can have one, such as 1.jpg."""
        return self._uploads[first] is not None and self._uploads[first] == self._uploads[second]

    def are_copies(self, first: int, second: int) -> bool:
        if self._paths[first] == self._paths[second]:
            return True
        one, other = self._thumbnails[first], self._thumbnails[second]
        if self.share_an_upload(first, second) and _could_be_augmented(one, other):
            return True
        correlations = unit_vectors(np.stack(orientations(other))) @ unit_vectors(one[None])[0]
        likely = np.flatnonzero(correlations >= correlations.max() - 0.01).tolist()  # several, if it is symmetric
        turns = [at for at in likely if abs(_difference(one, orientations(other)[at])).max() <= _THUMBNAIL_TOLERANCE]
        try:
            return bool(turns) and _agree(self._detail(first), self._detail(second), turns)
        except UnreadableImageError:
            return False

    @cached_property
    def _uploads(self) -> list[str | None]:
        return [match[1] if (match := _ROBOFLOW.match(PurePath(path).stem)) else None for path in self._paths]

    @cached_property
    def _hashes(self) -> np.ndarray:
        """pHash's low frequencies, without their signs and direction so that mirroring and turning change nothing.

        They are not rounded to bits, which on plain backgrounds flip with every JPEG artefact.
        """
        basis = dct(np.eye(SIDE, dtype=np.float32), norm="ortho", axis=0)[:_FREQUENCIES]
        chunks = np.array_split(self._thumbnails, len(self._thumbnails) // 4096 + 1)
        low = abs(np.concatenate([basis @ unit_vectors(one).reshape(one.shape) @ basis.T for one in chunks]))
        rows, columns = np.triu_indices(_FREQUENCIES)
        return (low[:, rows, columns] + low[:, columns, rows]) / 2

    def _read_detail(self, index: int) -> "_Detail":
        image = open_reduced(self._paths[index], 4 * _DETAIL_SIDE)
        side = max(1, min(_DETAIL_SIDE, min(image.size) // 2))  # finer detail depends on how a copy was resampled
        return _Detail(image.resize((side, side), Image.Resampling.BILINEAR), image.size)


class _Detail(NamedTuple):
    square: Image.Image
    decoded_size: tuple[int, int]

    def pixels(self, side: int) -> np.ndarray:
        resized = np.asarray(self.square.resize((side, side), Image.Resampling.BILINEAR), np.float32)
        return gaussian_filter(resized, (0.7, 0.7, 0))


def _agree(first: _Detail, second: _Detail, turns: list[int]) -> bool:
    side = min(first.square.width, second.square.width)
    one, other = first.pixels(side), second.pixels(side)
    if min(np.ptp(one, axis=2).max(), np.ptp(other, axis=2).max()) < 1:  # one of them has lost its colour
        one, other = (np.repeat((pixels @ _LUMA)[..., None], 3, axis=2) for pixels in (one, other))
    most = _RESAVED_TOLERANCE if first.decoded_size == second.decoded_size else _RESIZED_TOLERANCE
    tolerance = np.clip(max((one @ _LUMA).std(), (other @ _LUMA).std()), _FLAT_TOLERANCE, most)
    differences = (_difference(one, orientations(other)[turn]) for turn in turns)
    return any(abs(each @ _LUMA).max() <= tolerance and abs(each).max() <= _COLOUR_TOLERANCE for each in differences)


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """What is left once the darker has the brightness and contrast of the other, whose highlights may be burnt out."""
    dark, bright = sorted((first.astype(np.float32), second.astype(np.float32)), key=np.sum)
    unburnt = bright <= max(_BURNT, np.median(bright))
    gain = np.clip((bright[unburnt].std() + 1) / (dark[unburnt].std() + 1), 1 / _MAX_GAIN, _MAX_GAIN)
    offset = np.clip(np.median(bright - gain * dark), -_MAX_OFFSET, _MAX_OFFSET)
    most = gain * dark + offset
    least = most - max(0, gain * 255 + offset - 255) * dark / 255  # each pixel here averages some that may have burnt
    return bright - bright.clip(least, most)


def _nearest(queries: np.ndarray, hashes: np.ndarray) -> Iterator[list[int]]:
    """For each query, the indices of the few hashes that are near it. A k-d tree is ten times slower at this length."""
    # The product of these rows and the queries' is largest where the distance is smallest.
    table = np.column_stack([2 * hashes, -(hashes**2).sum(1)]).T
    for chunk in np.array_split(queries, len(queries) // 64 + 1):
        scores, rows = np.column_stack([chunk, np.ones(len(chunk), np.float32)]) @ table, np.arange(len(chunk))
        least, found = (chunk**2).sum(1) - _HASH_DISTANCE**2, []
        for _ in range(_CANDIDATES):
            best = scores.argmax(1)
            found.append(np.where(scores[rows, best] >= least, best, -1))
            scores[rows, best] = -np.inf
        yield from ([index for index in row if index >= 0] for row in np.transpose(found).tolist())


def _could_be_augmented(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the middle of one resembles some part of the other, at any tilt that Roboflow's presets give."""
    return max(_best_correlation(first, second), _best_correlation(second, first)) >= _AUGMENTED_CORRELATION


def _best_correlation(first: np.ndarray, second: np.ndarray) -> float:
    def part(image: Image.Image, reach: int, x: int = 0, y: int = 0) -> np.ndarray:
        box = (SIDE // 2 + x - reach, SIDE // 2 + y - reach, SIDE // 2 + x + reach, SIDE // 2 + y + reach)
        return np.asarray(image.resize((12, 12), Image.Resampling.BILINEAR, box))

    tilted = [Image.fromarray(second).rotate(angle, Image.Resampling.BILINEAR) for angle in (0, -10, 10, -20, 20)]
    parts = [part(*where) for where in product(tilted, (12, 10), (-2, 0, 2), (-2, 0, 2))]
    middles = orientations(part(Image.fromarray(first), 12))
    return float((unit_vectors(np.stack(middles)) @ unit_vectors(np.stack(parts)).T).max())
