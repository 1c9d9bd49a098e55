"""Sends large fp32 matrix products to the library that uses all of the CPU's vector width."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_ROWS = 1024  # below this, oneDNN's set-up for each new shape outweighs any gain

# PyTorch's fp32 products go to MKL, which keeps AVX-512 to Intel's processors. Only AMD's have SSE4a.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f"))
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`."""
    if PREFERS_ONEDNN and _suits_onednn(x):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")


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
            rows.T @ x.flatten(0, -2) if for_weight else None,  # oneDNN would first transpose both
            rows.sum(0) if for_bias else None,
        )


def _suits_onednn(x: Tensor) -> bool:
    if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_fp32 and x.numel() >= FEWEST_ROWS * x.shape[-1]
