"""Deformable attention in plain PyTorch: the reference, and the check of a kernel against it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

LevelShapes = Sequence[tuple[int, int]]
Gradients = tuple[Tensor, Tensor, Tensor]  # of value, offsets and logits

# No pixel is read from this far outside the image, even on a level one pixel wide.
OUTSIDE = 4.0

# The largest error allowed, relative to the tensor's largest value. For 16 bits: two ULPs.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def forward(value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
    """Compute `deformable_attention` with one `grid_sample` per level, in at least float32. Differentiable."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    batch, _, heads, channels = value.shape
    weights = _weights(logits.to(dtype))
    grids = _grids(offsets.to(dtype), *_centres_and_scales(anchors.to(dtype)))
    total = weights.new_zeros(batch * heads, channels, logits.shape[1])
    for level, image in enumerate(_images(value.to(dtype), level_shapes)):
        samples = grid_sample(image, grids[:, :, level], align_corners=False)  # (B*M, D, Q, P)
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
    for level, image in enumerate(_images(value.to(dtype), level_shapes)):
        grid = grids[:, :, level]
        grad_weights[:, :, level] = (grid_sample(image, grid, align_corners=False) * grad).sum(1)
        grad_image, grad_grids[:, :, level] = torch.ops.aten.grid_sampler_2d_backward(
            grad * weights[:, None, :, level], image, grid, 0, 0, False, [True, True]
        )  # 0, 0: bilinear, with zeros outside
        grad_pixels.append(grad_image.flatten(2))
    grad_logits = weights * (grad_weights - (weights * grad_weights).sum((2, 3), keepdim=True))
    return (
        torch.cat(grad_pixels, 2).unflatten(0, (batch, heads)).permute(0, 3, 1, 2),
        grad_grids.unflatten(0, (batch, heads)).transpose(1, 2) * 2 * scales,
        grad_logits.unflatten(0, (batch, heads)).transpose(1, 2),
    )


def _images(value: Tensor, level_shapes: LevelShapes) -> list[Tensor]:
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
    """The sampling locations as (B*M, Q, L, P, 2), where the image spans -1..1."""
    grids = 2 * (centres + offsets * scales) - 1
    return grids.nan_to_num(OUTSIDE).clamp(-OUTSIDE, OUTSIDE).transpose(1, 2).flatten(0, 1)


class Kernel(Protocol):
    """What every back end has. Inputs are checked and not empty; results may have any floating type and strides."""

    def forward(
        self, value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor
    ) -> Tensor: ...

    def backward(
        self,
        grad_output: Tensor,
        value: Tensor,
        level_shapes: LevelShapes,
        offsets: Tensor,
        logits: Tensor,
        anchors: Tensor,
    ) -> Gradients: ...


class Problem(NamedTuple):
    """The arguments of `deformable_attention`."""

    value: Tensor
    level_shapes: LevelShapes
    offsets: Tensor
    logits: Tensor
    anchors: Tensor

    def to(self, device: torch.device | str) -> "Problem":
        value, level_shapes, *others = self
        return Problem(value.to(device), level_shapes, *(tensor.to(device) for tensor in others))


def random_problem(
    dtype: torch.dtype = torch.float32,
    level_shapes: LevelShapes = ((9, 13), (5, 7), (3, 4), (1, 2)),
    *,
    batch: int = 2,
    queries: int = 7,
    heads: int = 8,
    channels: int = 32,
    points: int = 4,
) -> Problem:
    """Inputs on the CPU, some of whose points are outside. The same every time, and PyTorch's seed is left alone."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")

    levels, pixels = len(level_shapes), sum(height * width for height, width in level_shapes)
    return Problem(
        (2 * uniform(batch, pixels, heads, channels) - 1).to(dtype),
        level_shapes,
        (2 * uniform(batch, queries, heads, levels, points, 2) - 1).to(dtype),
        (6 * uniform(batch, queries, heads, levels, points) - 3).to(dtype),
        uniform(batch, queries, levels, 4),
    )


def measure_errors(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The largest error in the output and in each gradient, in the unit of TOLERANCES; infinite for a NaN."""
    problem = random_problem(dtype)
    problem.offsets[0, 0, :4, 0, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6e4], device="cpu")
    problem.anchors[1, 1, 0, 2] = torch.nan
    output = forward(*problem)
    grad_output = output.flip(1)  # any varied numbers of this shape will do
    expected = (output, *backward(grad_output, *problem))
    problem = problem.to(device)
    found = (kernel.forward(*problem), *kernel.backward(grad_output.to(device), *problem))
    names = ("output", "grad_value", "grad_offsets", "grad_logits")
    return {name: _error(a.cpu().float(), b.float()) for name, a, b in zip(names, found, expected, strict=True)}


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf, torch.inf).item()
