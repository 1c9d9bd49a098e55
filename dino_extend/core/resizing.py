"""Resizing inside a model, in a form that ONNX can hold."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.free_sizes import sizes_are_free


def resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """(B, C, H, W) at this (width, height), as Pillow's bilinear filter gives them."""
    width, height = size
    if not sizes_are_free() and (height, width) == tuple(map(int, images.shape[2:])):
        return images
    if sizes_are_free() or not torch.jit.is_tracing():
        return F.interpolate(images.float(), (height, width), mode="bilinear", antialias=True).to(images.dtype)
    # Opset 17 has no antialiasing, but the filter is a product with one matrix on each side.
    return _filter(int(images.shape[2]), height) @ images @ _filter(int(images.shape[3]), width).T


def _filter(old: int, new: int) -> Tensor:
    """(new, old) weights of a triangle that is at least one old pixel wide."""
    scale = old / new
    distances = (torch.arange(old) + 0.5 - (torch.arange(new)[:, None] + 0.5) * scale).abs()
    weights = (1 - distances / max(scale, 1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)
