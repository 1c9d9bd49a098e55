"""The picture sizes for a first spec."""

from typing import Any

import numpy as np

from dino_extend.preprocessing import Preprocessing

_TAO = Preprocessing()
_SCALES = (13 / 15, 14 / 15, 1, 16 / 15)  # close to the size in use, as fine-tuning is short
_SMALLEST_CROP = 5 / 6


def size_keys(stored: Preprocessing | None, picture_sizes: np.ndarray) -> dict[str, Any]:
    """Keys of `dataset.augmentation`; none where TAO's defaults fit. `picture_sizes` is (pictures, 2)."""
    chosen = stored or _suiting(picture_sizes)
    short = min(chosen.stretch_to) if chosen.stretch_to else chosen.short_side
    if short == _TAO.short_side:
        return {}
    training = {
        "scales": sorted({round(short * scale) for scale in _SCALES}),
        "train_random_resize": [short],
        "train_random_crop_min": round(short * _SMALLEST_CROP),
        "train_random_crop_max": short,
    }
    return training if stored else training | {"test_random_resize": short, "random_resize_max_size": chosen.max_side}


def _suiting(sizes: np.ndarray) -> Preprocessing:
    """Small pictures keep their size, since enlarging them costs time and adds no detail."""
    sizes = sizes[sizes.all(axis=1)]  # an unreadable picture has none
    if not len(sizes):
        return _TAO
    short = min(int(np.median(sizes.min(axis=1))), _TAO.short_side)
    long = max(int(np.median(sizes.max(axis=1))), round(short * _TAO.max_side / _TAO.short_side))
    return Preprocessing(short_side=short, max_side=min(long, _TAO.max_side))
