"""A picture between two transforms: a Pillow image, or a tensor once an entry has made one."""

from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from dino_extend.errors import DinoExtendError

# RGB; a tensor is (3, H, W), of uint8 or of floats in 0..1.
Picture: TypeAlias = Image.Image | tv_tensors.Image

# Noise and bicubic resizing leave some values outside 0..1. Normalising, or a scale of 0..255, leaves many far outside.
FAR_OUTSIDE = 0.25
MOST_FAR_OUTSIDE = 0.2


def checked_picture(image: Any) -> Picture:
    """What a transform returned, as a Picture. An error's text continues a sentence that names the transform."""
    if not isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        raise DinoExtendError(
            f"returned a {type(image).__name__} as the picture. Return a Pillow image, a tensor or a NumPy array."
        )
    if 0 in (image.size if isinstance(image, Image.Image) else image.shape):
        raise DinoExtendError("returned a picture with no pixels. Check the size that it crops to.")
    if isinstance(image, Image.Image):
        return image if image.mode == "RGB" else image.convert("RGB")
    pixels = _checked_pixels(image)
    return to_pillow(pixels) if isinstance(image, np.ndarray) and pixels.dtype == torch.uint8 else pixels


def to_pillow(image: Picture) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    pixels = image if image.dtype == torch.uint8 else (image.float().clamp(0, 1) * 255).round().to(torch.uint8)
    return functional.to_pil_image(pixels)


def to_array(image: Picture) -> np.ndarray:
    """(H, W, 3)."""
    return np.array(image) if isinstance(image, Image.Image) else image.permute(1, 2, 0).contiguous().numpy()


def _checked_pixels(image: np.ndarray | torch.Tensor) -> tv_tensors.Image:
    is_array = isinstance(image, np.ndarray)
    pixels = torch.from_numpy(np.atleast_3d(image).copy()).movedim(-1, 0) if isinstance(image, np.ndarray) else image
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise DinoExtendError(
            f"returned a picture of shape {tuple(image.shape)}. "
            + ("An array must be (height, width, 3)." if is_array else "A tensor must be (3, height, width).")
        )
    if pixels.is_floating_point():
        _check_range(pixels)
    elif pixels.dtype != torch.uint8:
        raise DinoExtendError(f"returned a picture of {image.dtype}. Return uint8, or floats from 0 to 1.")
    return tv_tensors.Image(pixels.detach().expand(3, -1, -1).contiguous())


def _check_range(pixels: torch.Tensor) -> None:
    if not pixels.isfinite().all():
        raise DinoExtendError("returned a picture that holds NaN or infinity.")
    if ((pixels - 0.5).abs() > 0.5 + FAR_OUTSIDE).float().mean() > MOST_FAR_OUTSIDE:
        raise DinoExtendError(
            f"returned a picture of floats from {pixels.min():.3g} to {pixels.max():.3g}, not from 0 to 1. "
            "Do not normalise, as dino-extend does that last; give ToDtype `scale: true`."
        )
