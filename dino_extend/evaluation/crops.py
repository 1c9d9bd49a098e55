"""Parts of images for a page, which draws the boxes over them."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

CONTEXT = 2.2  # a crop's side, over that of its boxes
MIN_SIDE = 96  # in the image's pixels
ASPECT = 4 / 3
CROP_WIDTH = 400


class Crop(NamedTuple):
    url: str
    window: tuple[int, int, int, int]  # left, top, right, bottom in the image's pixels

    def place(self, corners: Sequence[float]) -> str:
        """A box's position within the crop, as CSS."""
        left, top, right, bottom = self.window
        x, y, far_x, far_y = 100 * (np.array(corners) - [left, top] * 2) / ([right - left, bottom - top] * 2)
        return f"left: {x:.1f}%; top: {y:.1f}%; width: {far_x - x:.1f}%; height: {far_y - y:.1f}%"

    @property
    def aspect(self) -> float:
        left, top, right, bottom = self.window
        return (right - left) / (bottom - top)


def crop_around(image: Image.Image, boxes: Sequence[Sequence[float]]) -> Crop:
    """The boxes with their surroundings."""
    low, high, size = np.min(boxes, axis=0)[:2], np.max(boxes, axis=0)[2:], np.array(image.size)
    width = max(CONTEXT * max((high - low) * [1, ASPECT]), MIN_SIDE)
    sides = np.minimum(np.ceil([width, width / ASPECT]), size).astype(int)
    left, top = np.clip((low + high - sides) / 2, 0, size - sides).round().astype(int).tolist()
    window = (left, top, left + int(sides[0]), top + int(sides[1]))
    return Crop(jpeg_url(image.crop(window), (CROP_WIDTH, round(CROP_WIDTH / ASPECT))), window)


def jpeg_url(image: Image.Image, within: tuple[int, int], quality: int = 80) -> str:
    """Shrinks `image` in place."""
    jpeg = io.BytesIO()
    image.thumbnail(within)
    image.save(jpeg, "JPEG", quality=quality, icc_profile=None)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
