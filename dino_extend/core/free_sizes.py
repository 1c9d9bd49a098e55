"""Arithmetic on image sizes that a graph of any input size can hold.

While a model is traced, `int`, `max` and `if` freeze the example's size into the graph. These functions take plain
numbers as those do, but within `free_sizes` a side stays a traced tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from dino_extend.core.preprocessing import CANVAS_STEP, Preprocessing, canvas_size

Side = Any  # an int, or a traced tensor that holds one

_IS_FREE = ContextVar("sizes are free", default=False)


@contextmanager
def free_sizes() -> Iterator[None]:
    token = _IS_FREE.set(True)
    try:
        yield
    finally:
        _IS_FREE.reset(token)


def sizes_are_free() -> bool:
    return _IS_FREE.get()


def length(tensor: Tensor, axis: int) -> Side:
    return tensor.shape[axis] if sizes_are_free() else int(tensor.shape[axis])


def size_of(images: Tensor) -> tuple[Side, Side]:
    """The width and height of (B, C, H, W) images."""
    return length(images, 3), length(images, 2)


def at_least(side: Side, least: int) -> Side:
    return side.clamp(min=least) if isinstance(side, Tensor) else max(side, least)


def at_most(side: Side, most: int) -> Side:
    return side.clamp(max=most) if isinstance(side, Tensor) else min(side, most)


def steps_in(side: Side, step: int) -> Side:
    """How many it takes to cover the side. No operand is negative, as an export may truncate the division."""
    return (side + step - 1) // step


def nearest_multiple(side: Side, step: int) -> Side:
    steps = whole((real(side) / step).round()) if isinstance(side, Tensor) else round(side / step)
    return at_least(steps, 1) * step


def input_size(preprocessing: Preprocessing, width: Side, height: Side) -> tuple[Side, Side]:
    """`Preprocessing.input_size`, step for step, so that both round alike."""
    if preprocessing.stretch_to or not isinstance(width, Tensor):
        return preprocessing.input_size(width, height)
    if preprocessing.keeps_size:
        return width, height
    width, height = real(width), real(height)
    if preprocessing.fit_within:
        scale = torch.minimum(real(preprocessing.fit_within[0]) / width, real(preprocessing.fit_within[1]) / height)
        wide, high = (
            side.round() if preprocessing.rounding == "nearest" else side for side in (width * scale, height * scale)
        )
        return at_least(whole(wide), 1), at_least(whole(high), 1)
    short, long = torch.minimum(width, height), torch.maximum(width, height)
    wanted, limit = real(preprocessing.short_side), real(preprocessing.max_side)
    exact = torch.where(long / short * wanted > limit, limit * short / long, wanted)
    new_short = torch.maximum(exact.round(), real(1))
    new_long = new_short * long / short
    if preprocessing.rounding == "transformers":
        new_long = torch.where(whole(exact.round()) == whole(short), long, exact * long / short)
    is_upright = width < height
    return whole(torch.where(is_upright, new_short, new_long)), whole(torch.where(is_upright, new_long, new_short))


def padded_size(width: Side, height: Side, pad_to: tuple[int, int]) -> tuple[Side, Side]:
    """As `canvas_size`."""
    if not isinstance(width, Tensor):
        return canvas_size(width, height, pad_to)
    scale = torch.maximum(real(width) / real(pad_to[0]), real(height) / real(pad_to[1]))
    enlarged = (steps_in(whole((real(side) * scale).round()), CANVAS_STEP) * CANVAS_STEP for side in pad_to)
    fits = (width <= pad_to[0]) & (height <= pad_to[1])
    wide, high = (torch.where(fits, own, larger) for own, larger in zip(pad_to, enlarged, strict=True))
    return wide, high


def real(side: Side) -> Tensor:
    """In float64, as Python computes. It has an axis, since the exporter narrows a scalar to float32."""
    return (side if isinstance(side, Tensor) else torch.tensor(side)).reshape(1).double()


def whole(side: Tensor) -> Side:
    return side.long()[0]
