"""Deformable attention in plain PyTorch: the definition that the kernels are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

LevelShapes = Sequence[tuple[int, int]]
Gradients = tuple[Tensor, Tensor, Tensor]  # of value, offsets and logits

# No pixel is read from this far outside the picture, even on a level one pixel wide.
OUTSIDE = 4.0


def forward(value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
    """Compute `deformable_attention` with one `grid_sample` a level, in at least float32. Differentiable."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    batch, _, heads, channels = value.shape
    weights = _weights(logits.to(dtype))
    grids = _grids(offsets.to(dtype), *_centres_and_scales(anchors.to(dtype)))
    total = weights.new_zeros(batch * heads, channels, logits.shape[1])
    for level, picture in enumerate(_pictures(value.to(dtype), level_shapes)):
        samples = grid_sample(picture, grids[:, :, level], align_corners=False)  # (B*M, D, Q, P)
        total = total + (samples * weights[:, None, :, level]).sum(-1)
    return total.unflatten(0, (batch, heads)).permute(0, 3, 1, 2).flatten(2).to(value.dtype)


def backward(
    grad_output: Tensor, value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor
) -> Gradients:
    """The gradients of `forward`, written out because autograd is switched off inside a registered op."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    batch, _, heads, channels = value.shape
    weights = _weights(logits.to(dtype))
    centres, scales = _centres_and_scales(anchors.to(dtype))
    grids = _grids(offsets.to(dtype), centres, scales)
    grad = grad_output.to(dtype).unflatten(2, (heads, channels)).permute(0, 2, 3, 1).flatten(0, 1)[..., None]
    grad_pixels, grad_grids, grad_weights = [], torch.empty_like(grids), torch.empty_like(weights)
    for level, picture in enumerate(_pictures(value.to(dtype), level_shapes)):
        grid = grids[:, :, level]
        grad_weights[:, :, level] = (grid_sample(picture, grid, align_corners=False) * grad).sum(1)
        grad_picture, grad_grids[:, :, level] = torch.ops.aten.grid_sampler_2d_backward(
            grad * weights[:, None, :, level], picture, grid, 0, 0, False, [True, True]
        )  # 0, 0: bilinear, with zeros outside
        grad_pixels.append(grad_picture.flatten(2))
    grad_logits = weights * (grad_weights - (weights * grad_weights).sum((2, 3), keepdim=True))
    return (
        torch.cat(grad_pixels, 2).unflatten(0, (batch, heads)).permute(0, 3, 1, 2),
        grad_grids.unflatten(0, (batch, heads)).transpose(1, 2) * 2 * scales,
        grad_logits.unflatten(0, (batch, heads)).transpose(1, 2),
    )


def _pictures(value: Tensor, level_shapes: LevelShapes) -> list[Tensor]:
    """Each level as (B*M, D, H, W)."""
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([height * width for height, width in level_shapes], -1)
    return [level.unflatten(-1, shape) for level, shape in zip(levels, level_shapes, strict=True)]


def _weights(logits: Tensor) -> Tensor:
    """The softmax over all points, as (B*M, Q, L, P)."""
    return logits.flatten(3).softmax(-1).view(logits.shape).transpose(1, 2).flatten(0, 1)


def _centres_and_scales(anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Each (B, Q, 1, L, 1, 2). An anchor that is not finite is moved outside, which keeps the gradients finite."""
    anchors = anchors.detach()[:, :, None, :, None]
    finite = anchors.isfinite().all(-1, keepdim=True)
    return anchors[..., :2].where(finite, OUTSIDE), anchors[..., 2:].where(finite, 0.0)


def _grids(offsets: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
    """The sampling locations as (B*M, Q, L, P, 2), where the picture spans -1..1."""
    grids = 2 * (centres + offsets * scales) - 1
    return grids.nan_to_num(OUTSIDE).clamp(-OUTSIDE, OUTSIDE).transpose(1, 2).flatten(0, 1)
