"""Gives a backbone the pixel values that it was trained on.

The change is made inside the model, so that the old model, the new one and an export all take the same input.
"""

import numpy as np
from torch import nn

from dino_extend.model.architecture import PixelChange
from dino_extend.preprocessing import Preprocessing

# Mean and deviation of red, green and blue in 0..1. The first three are named as in Keras's `preprocess_input`.
_STYLES = {
    "torch": (Preprocessing.mean, Preprocessing.std),
    "caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3),
    "tf": ((0.5,) * 3, (0.5,) * 3),
    "unit": ((0.0,) * 3, (1.0,) * 3),
    "raw": ((0.0,) * 3, (1 / 255,) * 3),
}


def pixel_change(module: nn.Module, style: str | None, given: Preprocessing) -> PixelChange | None:
    """None if the backbone takes what the detector is given. A timm model says what it expects."""
    config = getattr(module, "pretrained_cfg", None) or {}
    mean, std = _STYLES[style] if style else (config.get("mean", given.mean), config.get("std", given.std))
    scale, shift = np.divide(given.std, std), np.subtract(given.mean, mean) / std
    if style != "caffe" and np.allclose(scale, 1) and np.allclose(shift, 0):
        return None
    return PixelChange(tuple(scale.tolist()), tuple(shift.tolist()), blue_first=style == "caffe")
