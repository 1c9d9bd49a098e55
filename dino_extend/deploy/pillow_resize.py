"""Pillow's resize of 8-bit images, to the last bit, in operators that ONNX has.

ONNX's own Resize leaves about one pixel in a thousand a level off, which moves a DETR's scores by up to 0.02.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dino_extend.core.free_sizes import Side, real, whole

RADII = {int(Image.Resampling.BILINEAR): 1, int(Image.Resampling.BICUBIC): 2}  # of the filters that it has
ONE = 2**22  # a weight is a whole number of these parts


def pillow_resize(image: Tensor, size: tuple[Side, Side], resample: int, antialias: bool) -> Tensor:
    """(H, W, 3) bytes as (3, height, width) bytes. Each pass rounds, so their order matters."""

    def resized(lines: Tensor, sides: Sequence[Side], axes: Sequence[int]) -> Tensor:
        for axis in axes:
            lines = _resampled(lines.transpose(0, axis), sides[1 - axis], resample, antialias).transpose(0, axis)
        return lines.permute(2, 0, 1)

    if not (antialias and _may_start_with_rows()):
        return resized(image, size, (1, 0))
    rows_lost, columns_lost = real(image.shape[0] - size[1]), real(image.shape[1] - size[0])
    rows_first = rows_lost > torch.maximum(2 * columns_lost, real(0))
    results = []
    for is_taken, axes in ((rows_first, (0, 1)), (~rows_first, (1, 0))):
        # A traced graph runs both orders, so the one that is not taken gets a single pixel.
        height, width, *sides = (whole(torch.where(is_taken, real(one), real(1))) for one in (*image.shape[:2], *size))
        results.append(resized(image[:height, :width], sides, axes))
    return torch.where(rows_first, results[0], results[1])


def _may_start_with_rows() -> bool:
    """Newer releases of Pillow do, for an image that loses over twice as many rows as columns."""
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 20), dtype=np.uint8))
    return noise.resize((15, 15)) != noise.resize((15, 40)).resize((15, 15))


def _resampled(lines: Tensor, count: Side, resample: int, antialias: bool) -> Tensor:
    """(N, M, 3) bytes as (count, M, 3)."""
    sources, weights = _taps(lines.shape[0], count, resample, antialias)
    total = weights[:, None] @ lines.flatten(1)[sources].int()  # (count, 1, taps) @ (count, taps, 3 M)
    levels = (total + ONE // 2).clamp(0, 255 * ONE).div(ONE, rounding_mode="trunc")
    return levels.byte().view(count, -1, 3)


def _taps(old: Side, new: Side, resample: int, antialias: bool) -> tuple[Tensor, Tensor]:
    """For each new line, the (new, taps) old lines that it mixes, and their weights."""
    scale = real(old) / real(new)
    spread = torch.maximum(scale, real(1)) if antialias else real(1)
    reach = RADII[resample] * spread
    centres = (torch.arange(new).double()[:, None] + 0.5) * scale
    first = (centres - reach + 0.5).long().clamp(min=0)
    sources = first + torch.arange(2 * whole(reach) + 2)
    is_inside = (sources < (centres + reach + 0.5).long()) & (sources < old)
    distances = ((sources.double() - centres + 0.5) * (real(1) / spread)).abs()
    weights = _filter(distances, resample, antialias) * is_inside.double()
    weights = weights / weights.sum(1, keepdim=True) * ONE
    return sources * is_inside.long(), (weights + 0.5 * weights.sign()).int()


def _filter(x: Tensor, resample: int, antialias: bool) -> Tensor:
    if resample == Image.Resampling.BILINEAR:
        return torch.maximum(1 - x, real(0))
    a = -0.5 if antialias else -0.75  # Pillow's cubic, or torchvision's
    outer = (((x - 5) * x + 8) * x - 4) * a * (x < 2).double()
    return torch.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, outer)
