"""Measures how far a kernel is from the reference."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dino_extend.ops import reference
from dino_extend.ops.reference import Gradients, LevelShapes

# The largest error allowed, as a share of the largest number in the tensor. For 16 bits: two steps of the type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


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
    output = reference.forward(*problem)
    grad_output = output.flip(1)  # any varied numbers of this shape will do
    expected = (output, *reference.backward(grad_output, *problem))
    problem = problem.to(device)
    found = (kernel.forward(*problem), *kernel.backward(grad_output.to(device), *problem))
    names = ("output", "grad_value", "grad_offsets", "grad_logits")
    return {name: _error(a.cpu().float(), b.float()) for name, a, b in zip(names, found, expected, strict=True)}


def _error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf, torch.inf).item()
