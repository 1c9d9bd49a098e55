"""Sine position codes."""

import math

import torch
from torch import Tensor


def sine_code(positions: Tensor, features: int, temperature: float = 10000) -> Tensor:
    """(...) positions in 0..1 -> (..., features), sines and cosines in turn."""
    exponents = torch.arange(0, features, 2, device=positions.device, dtype=positions.dtype) / features
    angles = (positions * (2 * math.pi))[..., None] / temperature**exponents
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def grid_code(valid: Tensor, features: int, temperature_h: float = 10000, temperature_w: float = 10000) -> Tensor:
    """(B, H, W), 1 on the picture and 0 on padding -> (B, H, W, features), y before x."""
    y, x = valid.cumsum(1), valid.cumsum(2)
    y, x = y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)
    return torch.cat([sine_code(y, features // 2, temperature_h), sine_code(x, features // 2, temperature_w)], dim=-1)


def box_code(boxes: Tensor, features: int) -> Tensor:
    """(..., 4) centre x, centre y, width, height -> (..., 4 * features), in the order y, x, width, height."""
    x, y, width, height = boxes.unbind(-1)
    return sine_code(torch.stack([y, x, width, height], dim=-1), features).flatten(-2)
