"""How an image becomes the model's input. Every task shares this, and checkpoints store it."""

from dataclasses import dataclass

import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are TAO's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    short_side: int = 800
    max_side: int = 1333
    stretch_to: tuple[int, int] | None = None  # (width, height); replaces the two sides above

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """The (width, height) at which the model sees an image of this size."""
        return self.stretch_to or fit_size(width, height, self.short_side, self.max_side)

    def normalise(self, image: Image.Image) -> torch.Tensor:
        """An RGB image as a (3, H, W) tensor, at its own size."""
        mean, std = torch.tensor(self.mean)[:, None, None], torch.tensor(self.std)[:, None, None]
        return (pil_to_tensor(image) / 255 - mean) / std

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.normalise(image.resize(self.input_size(*image.size), Image.Resampling.BILINEAR))


def fit_size(width: int, height: int, short_side: int, max_side: int | None = None) -> tuple[int, int]:
    """Scale the short side to `short_side`, or less if the long one would pass `max_side`. Rounds as TAO does."""
    short, long = sorted((width, height))
    if max_side is not None and long / short * short_side > max_side:
        short_side = max(1, round(max_side * short / long))
    long_side = int(short_side * long / short)
    return (short_side, long_side) if width < height else (long_side, short_side)
