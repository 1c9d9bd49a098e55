"""Small squares that stand in for images, and how alike two of them are."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache

import numpy as np
from PIL import Image

from dino_extend.core.progress import with_progress
from dino_extend.data.images import MAX_PIXELS, UnreadableImageError, open_image, upright

SIDE = 32
_THREADS = 4  # each may hold a whole decoded image
_FILES_AT_ONCE = 256  # bounds the wait after Ctrl-C
_NOISE = 1.0  # grey levels; an image with less contrast than this correlates with nothing


def read_thumbnails(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """(images, SIDE, SIDE) grey bytes, and (images,) whether each file is readable."""
    thumbnails, readable = np.zeros((len(paths), SIDE, SIDE), np.uint8), np.zeros(len(paths), bool)
    with _threads() as run:
        chunks = (paths[start : start + _FILES_AT_ONCE] for start in range(0, len(paths), _FILES_AT_ONCE))
        found = (thumbnail for chunk in chunks for thumbnail in run(_thumbnail, chunk))
        for index, thumbnail in enumerate(with_progress(found, "Looking for duplicate images", len(paths))):
            if thumbnail is not None:
                thumbnails[index], readable[index] = thumbnail, True
    return thumbnails, readable


@contextmanager
def _threads() -> Iterator[Callable[..., Iterator[np.ndarray | None]]]:
    # Opening an image saves and restores the warning filters, which threads can leave in a muddle.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(_THREADS) as pool:
        yield pool.map


def _thumbnail(path: str) -> np.ndarray | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - pathlib is several times slower, per image
        return _remembered(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, UnreadableImageError):
        return None


@lru_cache(maxsize=2**17)  # a run may prepare its data twice, and a study does for each trial
def _remembered(path: str, _version: tuple[int, ...]) -> np.ndarray:
    return np.asarray(open_reduced(path, 4 * SIDE).convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def open_reduced(path: str, side: int) -> Image.Image:
    """As `open_image`, but a large JPEG is decoded at a fraction of its size, with sides of at least `side`."""
    with (
        suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError),  # `open_image` says what is wrong
        warnings.catch_warnings(action="ignore"),
        Image.open(path, formats=["JPEG"]) as image,
    ):
        if image.width * image.height <= MAX_PIXELS:
            image.draft("RGB", (side, side))
            return upright(image)
    return open_image(path)


def orientations(square: np.ndarray) -> list[np.ndarray]:
    """The eight ways to mirror it and turn it by quarters, starting with itself."""
    return [
        each[::down, ::across] for each in (square, square.swapaxes(0, 1)) for down in (1, -1) for across in (1, -1)
    ]


def unit_vectors(thumbnails: np.ndarray) -> np.ndarray:
    """(n, pixels), so that a dot product is a correlation, whatever the brightness and contrast."""
    pixels = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    pixels -= pixels.mean(1, keepdims=True)
    return pixels / np.maximum(np.linalg.norm(pixels, axis=1, keepdims=True), _NOISE * pixels.shape[1] ** 0.5)
