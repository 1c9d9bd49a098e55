"""An image processor's `pad_size`. The model pads its own input, so its callers deal only in unpadded images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import Targets
from dino_extend.core.free_sizes import padded_size, size_of, steps_in


def padded(images: Tensor, padding_mask: Tensor | None, pad_to: tuple[int, int], step: int) -> tuple[Tensor, Tensor]:
    """Normalised images with zeros at the bottom and right, to a multiple of `step`, and their (B, H, W) mask."""
    width, height = size_of(images)
    right, bottom = (steps_in(side, step) * step for side in padded_size(width, height, pad_to))
    margins = (0, right - width, 0, bottom - height)
    inside = torch.ones_like(images[:, 0]) if padding_mask is None else (~padding_mask).to(images.dtype)
    return F.pad(images, margins), F.pad(inside, margins) < 0.5  # TensorRT pads no booleans


def image_shares(padding_mask: Tensor) -> Tensor:
    """(B, 1, 4) factors that turn a box in 0..1 of its image into one in 0..1 of the canvas."""
    width, height = ((~edge).float().mean(1) for edge in (padding_mask[:, 0], padding_mask[:, :, 0]))
    return torch.stack([width, height, width, height], dim=-1)[:, None]


def on_canvas(targets: Targets, shares: Tensor | None) -> Targets:
    if shares is None:
        return targets
    objects, ignored = (kind._replace(boxes=kind.boxes * shares) for kind in (targets.objects, targets.ignored))
    return targets._replace(objects=objects, ignored=ignored)
