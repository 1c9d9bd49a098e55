"""The ways in which a deployed pipeline can turn a picture into a tensor, right and wrong."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from dino_extend.deploy.interface import Size
from dino_extend.preprocessing import Preprocessing


class Layout(NamedTuple):
    picture: Size
    canvas: Size  # larger where there is padding


@dataclass(frozen=True)
class Pipeline:
    preprocessing: Preprocessing  # its mean and deviations are for red, green and blue, even with `bgr`
    bgr: bool = False
    padding: Literal["corner", "centre"] | None = None  # keep the shape within `stretch_to`, on black
    area_like: "Pipeline | None" = None  # scale to as many pixels as that one keeps, to tell size from shape

    def __call__(self, image: Image.Image) -> Tensor:
        layout = self.layout(image.size)
        canvas = Image.new("RGB", layout.canvas)
        canvas.paste(image.resize(layout.picture, Image.Resampling.BILINEAR), self._corner(layout))
        tensor = self.preprocessing.normalise(canvas)
        return tensor.flip(0) if self.bgr else tensor

    def layout(self, size: Size) -> Layout:
        picture = canvas = self.preprocessing.input_size(*size)
        if self.padding:
            (width, height), (most_width, most_height) = size, canvas
            fitted = min(most_width, most_height * width // height), min(most_height, most_width * height // width)
            picture = _scaled(fitted, 1)
        if self.area_like is None:
            return Layout(picture, canvas)
        scale = math.sqrt(math.prod(self.area_like.layout(size).picture) / math.prod(picture))
        return Layout(_scaled(picture, scale), _scaled(canvas, scale))

    def without_padding(self, boxes: Tensor, size: Size) -> Tensor:
        """Centres and sides in 0..1 of the canvas become those in 0..1 of the picture."""
        if not self.padding:
            return boxes
        layout = self.layout(size)
        pixels = boxes * torch.tensor(layout.canvas * 2) - torch.tensor([*self._corner(layout), 0, 0])
        return pixels / torch.tensor(layout.picture * 2)

    def normalising(self, mean: tuple[float, ...], std: tuple[float, ...]) -> "Pipeline":
        return replace(self, preprocessing=replace(self.preprocessing, mean=mean, std=std))

    def coloured_as(self, other: "Pipeline") -> "Pipeline":
        return replace(self.normalising(other.preprocessing.mean, other.preprocessing.std), bgr=other.bgr)

    def _corner(self, layout: Layout) -> Size:
        if self.padding != "centre":
            return 0, 0
        return (layout.canvas[0] - layout.picture[0]) // 2, (layout.canvas[1] - layout.picture[1]) // 2


def numbers(values: tuple[float, ...]) -> str:
    """A mean or deviations as messages show them."""
    return ", ".join(f"{value:.3g}" for value in values)


def _scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
