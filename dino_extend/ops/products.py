"""Sends large matrix products the fastest way that the CPU has."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_ROWS = 1024  # below this, oneDNN's set-up for each new shape outweighs any gain
# PyTorch's fp32 products go to MKL, which keeps its best code for Intel's processors. Only AMD's have SSE4a.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx2")))
HAS_BF16 = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`."""
    if not may_take_fast_paths(x) or x.dtype == torch.float64 or x.numel() < FEWEST_ROWS * x.shape[-1]:
        return F.linear(x, weight, bias)
    if not torch.is_autocast_enabled("cpu"):
        if PREFERS_ONEDNN and x.dtype == torch.float32:
            return _OneDnnLinear.apply(x, weight, bias)
    elif HAS_BF16 and torch.get_autocast_dtype("cpu") == torch.bfloat16 and not torch.is_grad_enabled():
        # Adds the bias as it stores each sum. `F.linear` would fill the result with it first, and read that back.
        factors = (part if part is None else part.bfloat16().contiguous() for part in (x, weight, bias))
        return torch.ops.mkldnn._linear_pointwise(*factors, "none", [], "")
    return F.linear(x, weight, bias)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As a 1 x 1 convolution on a channels-last map, which is faster than oneDNN's own matrix product."""
    column = x.contiguous().view(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # (1, C, rows, 1)
    kernel, bias = weight.contiguous()[..., None, None], None if bias is None else bias.contiguous()
    padding, stride, dilation, groups, activation = [0, 0], [1, 1], [1, 1], 1, "none"
    output = torch.ops.mkldnn._convolution_pointwise(
        column, kernel, bias, padding, stride, dilation, groups, activation, [], ""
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
        product = F.linear if torch.is_grad_enabled() else onednn_product  # only the first has a derivative
        return (
            product(grad, weight.T) if for_x else None,
            rows.T @ x.flatten(0, -2) if for_weight else None,  # oneDNN is slower at this one
            rows.sum(0) if for_bias else None,
        )


def prefers_others_to_mkl(x: Tensor) -> bool:
    """Whether another way to multiply `x` is both faster and safe to take."""
    return PREFERS_ONEDNN and may_take_fast_paths(x)


def may_take_fast_paths(x: Tensor) -> bool:
    """Compilers, tracers, `vmap` and tensor subclasses know only PyTorch's ordinary operators."""
    if not x.is_cpu or torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
        return False
    if not torch.backends.mkldnn.enabled:  # the user's switch for all of them
        return False
    return not torch._C._are_functorch_transforms_active() and torch._C._len_torch_dispatch_stack() == 0
