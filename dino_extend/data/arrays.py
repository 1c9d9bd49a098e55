"""Paths, PIL images, arrays and tensors as the images that `predict` runs on."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dino_extend.core.deep_pixels import DEEP_PIXELS, DeepPixels
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.bit_depth import loses_its_detail, to_bytes
from dino_extend.data.images import ImageOrPath, list_images, names_several, upright

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_OVERSHOOT = 0.01  # what resizing may add to values in 0..1


def is_one_image(source: object) -> bool:
    """False for a folder, a pattern, a batch or a list, however many images it holds."""
    if isinstance(source, str | os.PathLike):
        return not names_several(Path(os.path.expanduser(source)))  # noqa: PTH111 (never raises)
    return source.ndim != 4 if isinstance(source, np.ndarray | Tensor) else isinstance(source, Image.Image)


def as_images(source: Any, deep_pixels: DeepPixels = DEEP_PIXELS) -> list[ImageOrPath]:
    """Files stay unopened."""
    if isinstance(source, str | os.PathLike):
        if not (paths := list_images([Path(source).expanduser().absolute()])):
            raise DinoExtendError(f"There are no images in {source}. Check the path.")
        return [*paths]
    if is_one_image(source):
        image = upright(source, deep_pixels) if isinstance(source, Image.Image) else _from_array(source, deep_pixels)
        if not all(image.size):
            raise DinoExtendError(f"An image of {image.width} x {image.height} pixels is empty. Check how it was cut.")
        return [image]
    if isinstance(source, bytes | dict) or not isinstance(source, Iterable):
        raise DinoExtendError(
            f"A value of type {type(source).__name__} is not an image. "
            "Give a path, a PIL image, an RGB array or a tensor, or a list of them."
        )
    return [image for each in source for image in as_images(each, deep_pixels)]


def _from_array(source: np.ndarray | Tensor, deep_pixels: DeepPixels) -> Image.Image:
    if isinstance(source, Tensor):
        pixels = (source.float() if source.is_floating_point() else source).numpy(force=True)
    else:
        pixels = source
    if pixels.ndim == 2:
        return _from_grey(pixels, deep_pixels)
    axes = (0, 2) if isinstance(source, Tensor) else (2, 0)  # each library's own layout first
    axis = next((axis for axis in axes if pixels.ndim == 3 and pixels.shape[axis] in _CHANNELS), None)
    if axis is None or not pixels.size:
        raise DinoExtendError(f"An array of shape {list(pixels.shape)} is not an image. Give (H, W, 3) or (3, H, W).")
    pixels = np.moveaxis(pixels, axis, 2)
    return (
        _from_grey(pixels[..., 0], deep_pixels) if pixels.shape[2] == 1 else Image.fromarray(_as_bytes(pixels[..., :3]))
    )


def _from_grey(pixels: np.ndarray, deep_pixels: DeepPixels) -> Image.Image:
    """As a file of these pixels is read. No file holds int64, which is what Python's integers become."""
    is_deep = pixels.dtype.kind in "buif" and pixels.dtype != np.uint8
    if pixels.dtype == np.int64:
        is_deep = not 0 <= pixels.min(initial=0) <= pixels.max(initial=0) <= 255
    return Image.fromarray(to_bytes(pixels, deep_pixels) if is_deep else _as_bytes(pixels)).convert("RGB")


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    white = 1 if pixels.dtype.kind == "f" else 255
    low, high = pixels.min(initial=0), pixels.max(initial=0)
    if not -_OVERSHOOT <= low <= high <= white + _OVERSHOOT:
        raise DinoExtendError(
            f"An image of {pixels.dtype} has values from {low:g} to {high:g}. "
            "Give integers from 0 to 255 or floats from 0 to 1, without normalising them."
        )
    if white == 1 and loses_its_detail(pixels):
        warn(
            f"A colour image of {pixels.dtype} has values only from {pixels.min():g} to {pixels.max():g}, so it is "
            "nearly flat in 8 bits. Scale it to fill 0 to 1, or give it as one grey channel."
        )
    return (pixels * (255 / white)).round().clip(0, 255).astype(np.uint8)
