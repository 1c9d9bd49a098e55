"""How an image becomes the model's input. Every task shares this, and checkpoints store it."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch
from PIL import Image
from pydantic import model_validator

from dino_extend.core.deep_pixels import DEEP_PIXELS, DeepPixels
from dino_extend.core.errors import DinoExtendError

SizeSource = int | str | tuple[int, int]  # a short side, "SHORT,LONG", "WIDTHxHEIGHT" or (width, height)

MIN_SIDE, MAX_SIDE = 32, 8192
CANVAS_STEP = 32  # RT-DETR takes only multiples of this
_SIZE = re.compile(r"(\d{1,9})(?:\s*([x\u00d7*,:/])\s*(\d{1,9}))?")


@dataclass(frozen=True)
class Preprocessing:
    """The defaults are TAO's."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    short_side: int = 800
    max_side: int = 1333
    stretch_to: tuple[int, int] | None = None  # (width, height); replaces the two sides above
    rounding: Literal["tao", "transformers", "nearest"] = "tao"  # they differ by a pixel; the last needs `fit_within`
    antialias: bool = True
    # Not compared, since equality asks whether the size is TAO's default.
    deep_pixels: DeepPixels = field(default=DEEP_PIXELS, compare=False)
    fit_within: tuple[int, int] | None = None  # the two sides as (width, height), if they do not turn with the image
    pad_to: tuple[int, int] | None = None  # (width, height). The model itself pads, so no method here does
    resample: int = int(Image.Resampling.BILINEAR)
    keeps_size: bool = False  # the model resizes images itself

    def __post_init__(self) -> None:
        """Whoever sets another size need not know of `fit_within`."""
        if self.fit_within and (self.stretch_to or sorted(self.fit_within) != [self.short_side, self.max_side]):
            object.__setattr__(self, "fit_within", None)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """A file that names no rule for deep pixels was written when there was only one."""
        return {"deep_pixels": "divided_by_257"} | stored if isinstance(stored, dict) else stored

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """The (width, height) at which the model sees an image of this size."""
        if self.keeps_size and not self.stretch_to:
            return width, height
        if self.fit_within and self.rounding == "nearest":
            return nearest_fit(width, height, self.fit_within)
        if self.fit_within:
            scale = min(self.fit_within[0] / width, self.fit_within[1] / height)
            return max(1, int(width * scale)), max(1, int(height * scale))
        fit = _fit_size_as_transformers if self.rounding == "transformers" else fit_size
        return self.stretch_to or fit(width, height, self.short_side, self.max_side)

    @property
    def size_text(self) -> str:
        """The input size, as results print it."""
        if self.stretch_to:
            return "{} x {}".format(*self.stretch_to)
        if self.keeps_size:
            return "each image's own size"
        if self.fit_within:
            return "within {} x {}".format(*self.fit_within)
        return f"short side {self.short_side}, long side at most {self.max_side}"

    def size_json(self) -> dict[str, Any]:
        """The input size, as reports store it."""
        stretch_to = list(self.stretch_to) if self.stretch_to else None
        return {"short_side": self.short_side, "max_side": self.max_side, "stretch_to": stretch_to}

    def sized_as(self, other: "Preprocessing") -> Self:
        size = {
            name: getattr(other, name) for name in ("short_side", "max_side", "stretch_to", "fit_within", "keeps_size")
        }
        return replace(self, **size, pad_to=self.pad_to and (other.pad_to or self.pad_to))

    def with_room(self) -> Self:
        """After a change of size: with padding that holds every image, since transformers refuses a larger one."""
        largest = self.stretch_to or self.fit_within or (self.max_side, self.max_side)
        return replace(self, pad_to=self.pad_to and canvas_size(*largest, self.pad_to))

    def with_short_side(self, side: int) -> Self:
        """The long side is capped in TAO's proportion."""
        max_side = round(side * Preprocessing.max_side / Preprocessing.short_side)
        return replace(self, short_side=side, max_side=max_side, stretch_to=None, fit_within=None, keeps_size=False)

    def with_size(self, size: SizeSource) -> Self:
        """At a size that the user gave."""
        text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
        parts = _SIZE.fullmatch(text.strip().lower())
        sides = [int(side) for side in (parts[1], parts[3]) if side] if parts else []
        if not parts or not MIN_SIDE <= min(sides) <= max(sides) <= MAX_SIDE:
            raise DinoExtendError(
                f"The input size {size!r} cannot be used. Give a short side (256), a short side and the most that the "
                f"long side may be (256,448), or a width and height to stretch to (960x544), each from {MIN_SIDE} to "
                f"{MAX_SIDE} pixels."
            )
        if len(sides) == 1:
            return self.with_short_side(sides[0]).with_room()
        stretch_to = None if parts[2] in ",:/" else (sides[0], sides[1])
        return replace(
            self, short_side=min(sides), max_side=max(sides), stretch_to=stretch_to, fit_within=None, keeps_size=False
        ).with_room()

    def resize(self, image: Image.Image) -> Image.Image:
        size = self.input_size(*image.size)
        if self.antialias or self.resample not in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
            return image.resize(size, self.resample)
        # Imported here, as it takes seconds that `inspect` and `remap` would wait too.
        from torchvision.transforms.v2.functional import pil_to_tensor, resize, to_pil_image

        return to_pil_image(resize(pil_to_tensor(image), list(size[::-1]), self.resample, antialias=False))

    def normalise(self, image: Image.Image | torch.Tensor) -> torch.Tensor:
        """An RGB image, or its (3, H, W) bytes on any device, as a (3, H, W) tensor at its own size."""
        from torchvision.transforms.v2.functional import pil_to_tensor

        pixels = image if isinstance(image, torch.Tensor) else pil_to_tensor(image)
        # 255 is a tensor too: a GPU would multiply by a number's inverse, and round differently from the CPU.
        white, mean, std = torch.tensor([(255.0,) * 3, self.mean, self.std], device=pixels.device)[..., None, None]
        return (pixels / white - mean) / std

    def standardise(self, rgb: torch.Tensor) -> torch.Tensor:
        """From (..., 3, H, W) in 0..1."""
        mean, std = rgb.new_tensor([self.mean, self.std])[..., None, None]
        return (rgb - mean) / std

    def to_rgb(self, images: torch.Tensor) -> torch.Tensor:
        """The reverse of `standardise`."""
        mean, std = images.new_tensor([self.mean, self.std])[..., None, None]
        return images * std + mean

    def __call__(self, image: Image.Image) -> torch.Tensor:
        return self.normalise(self.resize(image))


def canvas_size(width: int, height: int, pad_to: tuple[int, int]) -> tuple[int, int]:
    """`pad_to`, enlarged in its own proportions if an image of this size does not fit it."""
    scale = max(width / pad_to[0], height / pad_to[1])
    wide, high = (math.ceil(round(side * scale) / CANVAS_STEP) * CANVAS_STEP for side in pad_to)
    return (wide, high) if scale > 1 else pad_to


def nearest_fit(width: int, height: int, within: tuple[int, int]) -> tuple[int, int]:
    """The largest size of these proportions that fits, rounded as Ultralytics' letterbox does."""
    scale = min(within[0] / width, within[1] / height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def fit_size(width: int, height: int, short_side: int, max_side: int | None = None) -> tuple[int, int]:
    """Scale the short side to `short_side`, or less if the long one would pass `max_side`. Rounds as TAO does."""
    short, long = sorted((width, height))
    if max_side is not None and long / short * short_side > max_side:
        short_side = max(1, round(max_side * short / long))
    long_side = int(short_side * long / short)
    return (short_side, long_side) if width < height else (long_side, short_side)


def _fit_size_as_transformers(width: int, height: int, short_side: int, max_side: int) -> tuple[int, int]:
    """The long side follows the short one before that is rounded."""
    short, long = sorted((width, height))
    exact = max_side * short / long if long / short * short_side > max_side else short_side
    sides = (short, long) if round(exact) == short else (max(1, round(exact)), int(exact * long / short))
    return sides if width < height else sides[::-1]
