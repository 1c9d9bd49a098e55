"""Pixels of more than 8 bits, such as a thermal camera's, as the bytes that a model takes."""

import re

import numpy as np
from PIL import Image

from dino_extend.core.deep_pixels import DEEP_PIXELS, DeepPixels

_WHITES = (1, 255, 65535)  # the usual ranges, each from 0
_OUTLIER_PERCENT = 0.1  # at each end
_ROUNDING = 1e-3  # of a level; float32 errs by less
_DEEP_COLOUR = re.compile(r";16[BLN]|\('RGB', 65535\)")  # in the arguments of Pillow's decoders
MIN_COLOUR_LEVELS = 64  # of 256. 14-bit values in a 16-bit file stay below this
FLAT_LEVELS = 17  # of 256. 12-bit values scaled as if they had 16 bits stay below this


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the upper byte of such a file, and tells its depth only until it is loaded."""
    return not is_deep_grey(image) and bool(_DEEP_COLOUR.search(str(getattr(image, "tile", ""))))


def to_bytes(pixels: np.ndarray, rule: DeepPixels = DEEP_PIXELS) -> np.ndarray:
    """Stored models rely on each rule, so a change needs a new name."""
    return _divided_by_257(pixels) if rule == "divided_by_257" else _in_usual_or_own_range(pixels)


def _divided_by_257(pixels: np.ndarray) -> np.ndarray:
    """16 bits are divided and other types are clipped, except for values in 0..1, which that would make black."""
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        return (pixels // 257).astype(np.uint8)
    values = np.nan_to_num(pixels.astype(np.float64))
    is_unit = pixels.dtype.kind in "bf" and values.max(initial=0) <= 1
    return ((255 * values).round() if is_unit else values).clip(0, 255).astype(np.uint8)


def _in_usual_or_own_range(pixels: np.ndarray) -> np.ndarray:
    values = pixels.astype(np.float64)
    black, white = _black_and_white(values[np.isfinite(values)])
    values.clip(black, white, out=values)
    values -= black
    values *= 255 / (white - black)
    return np.nan_to_num(values, copy=False).round(out=values).astype(np.uint8)


def loses_its_detail(pixels: np.ndarray) -> bool:
    """Whether floats in 0..1 would be nearly flat as bytes, though they hold finer steps."""
    return 0 < 255 * np.ptp(pixels) < FLAT_LEVELS and not _were_bytes(pixels, 1)


def _were_bytes(values: np.ndarray, white: int) -> bool:
    """Whether this is an 8-bit image that was only scaled to `white`."""
    if not 0 <= values.min() < values.max() <= white:
        return False
    levels = values * (255 / white)
    return bool(np.ptp(levels) > 0.5 and (abs(levels - levels.round()) < _ROUNDING).all())


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    """A usual range, if the image was scaled to it from 8 bits or fills half of it. Otherwise the image's own."""
    if not values.size:
        return 0, 1
    if white := next((white for white in (1, 65535) if _were_bytes(values, white)), None):
        return 0, white
    low, high = _range_without_outliers(values)
    white = next((white for white in _WHITES if 0 <= low <= high <= white), None)
    if white and (low == high or high - low >= white / 2):
        return 0, white
    return (low, high) if low < high else (0, _WHITES[-1])


def _range_without_outliers(values: np.ndarray) -> tuple[float, float]:
    """Dead pixels and "no data" marks would flatten the rest. However many they are, they hold the extreme values."""
    lowest, highest = values.min(), values.max()
    for sample in (values[(lowest < values) & (values < highest)], values):
        low, high = np.percentile(sample, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT]) if sample.size else (0, 0)
        if margin := (high - low) / 2:  # which keeps a small object apart from the brightest of its background
            return max(lowest, low - margin), min(highest, high + margin)
    return lowest, highest
