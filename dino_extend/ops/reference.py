"""Deformable attention in plain PyTorch: the definition that the kernels are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

# No pixel is read from this far outside the picture, even on a level one pixel wide.
OUTSIDE = 4.0


def reference_attention(
    value: Tensor,
    level_shapes: Sequence[tuple[int, int]],
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
) -> Tensor:
    """Compute `deformable_attention` with one `grid_sample` a level, in at least float32."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    batch, queries, heads = logits.shape[:3]
    weights = logits.to(dtype).flatten(3).softmax(-1).view(logits.shape)
    weights = weights.transpose(1, 2).flatten(0, 1)  # (B*M, Q, L, P)
    grids = _grids(offsets.to(dtype), anchors.detach().to(dtype))
    pixels = value.to(dtype).permute(0, 2, 3, 1).flatten(0, 1)  # (B*M, D, S)
    levels = pixels.split([height * width for height, width in level_shapes], dim=-1)
    total = pixels.new_zeros(batch * heads, value.shape[-1], queries)
    for level, shape in enumerate(level_shapes):
        picture = levels[level].unflatten(-1, shape)
        samples = grid_sample(picture, grids[:, :, level], align_corners=False)  # (B*M, D, Q, P)
        total = total + (samples * weights[:, None, :, level]).sum(-1)
    total = total.view(batch, heads * value.shape[-1], queries)
    return total.transpose(1, 2).contiguous().to(value.dtype)


def _grids(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Give the sampling locations as (B*M, Q, L, P, 2) in -1..1."""
    anchors = anchors.nan_to_num(torch.inf, torch.inf, -torch.inf)[:, :, None, :, None]
    grids = 2 * (anchors[..., :2] + offsets * anchors[..., 2:]) - 1
    grids = grids.nan_to_num(OUTSIDE).clamp(-OUTSIDE, OUTSIDE)
    return grids.transpose(1, 2).flatten(0, 1)
