"""Sends large fp32 matrix products to the faster of the CPU's two libraries."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["none", "relu", "gelu"]

FEWEST_ROWS = 1024  # below this, oneDNN's set-up for each new shape outweighs any gain
# PyTorch's fp32 products go to MKL, which keeps its best code for Intel's processors. Only AMD's have SSE4a.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx2")))

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {"none": lambda x: x, "relu": torch.relu_, "gelu": F.gelu}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> Tensor:
    """`F.linear`, and then the activation."""
    if not avoids_mkl(x) or x.numel() < FEWEST_ROWS * x.shape[-1]:
        return _ACTIVATIONS[activation](F.linear(x, weight, bias))
    if torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in (x, weight, bias)):
        return _ACTIVATIONS[activation](_OneDnnLinear.apply(x, weight, bias))
    return onednn_product(x, weight, bias, activation)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none") -> Tensor:
    """As a 1 x 1 convolution on a channels-last map, which is faster than oneDNN's own matrix product."""
    column = x.contiguous().view(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # (1, C, rows, 1)
    kernel = weight.contiguous()[..., None, None]
    padding, stride, dilation, groups, approximation = [0, 0], [1, 1], [1, 1], 1, "none"
    output = torch.ops.mkldnn._convolution_pointwise(
        column, kernel, bias, padding, stride, dilation, groups, activation, [], approximation
    )
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).detach()  # no longer a view, so it can be changed


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return onednn_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            onednn_product(grad, weight.T) if for_x else None,
            rows.T @ x.flatten(0, -2) if for_weight else None,  # oneDNN is slower at this one
            rows.sum(0) if for_bias else None,
        )


def avoids_mkl(x: Tensor) -> bool:
    """Whether products of `x` would go to MKL, where another way is faster and nothing is recording a graph."""
    if not (PREFERS_ONEDNN and x.is_cpu) or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_fp32 and type(x) is Tensor and torch.backends.mkldnn.enabled  # a subclass may have no numbers to read
