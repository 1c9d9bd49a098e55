"""CPU fast paths for linear layers, dense self-attention and depthwise convolution."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.ops.cpu import fastest_entry, run_job

MIN_ROWS = 1024  # below this, oneDNN's set-up for each new shape outweighs any gain
LARGE_WEIGHT = 2**19  # with more elements than this, half as many rows are enough
# PyTorch's fp32 products go to MKL, which keeps its best code for Intel's processors. Only AMD's have SSE4a.
PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx2")))
HAS_BF16 = torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

MIN_TOKENS = 128
ROWS = 8  # the kernels take tokens and channels this many at a time
WORD_BYTES = 4

_FACTORS = ("query", "key", "value", "grad_output")
_FLOATS = ("log_total", "mean_grad", "output", "grad_query", "grad_key", "grad_value")

SIDE, MARGIN = 7, 3
LANES = 16  # the widest kernel takes channels this many at a time
BANDS = 16  # tasks per image


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`."""
    if not may_take_fast_paths(x) or x.dtype == torch.float64:
        return F.linear(x, weight, bias)
    if x.numel() < (MIN_ROWS // 2 if weight.numel() > LARGE_WEIGHT else MIN_ROWS) * x.shape[-1]:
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


class _AttentionJob(ctypes.Structure):
    """Mirrors `DenseJob` in csrc/job.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "tokens", "heads", "channels", "padded_tokens")),
        *((f"{name}_by_{axis}", ctypes.c_void_p) for name in _FACTORS for axis in ("token", "channel")),
        *((name, ctypes.c_void_p) for name in _FLOATS),
        ("scale", ctypes.c_float),
        ("next_task", ctypes.c_int64),
    )


def self_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All three, and the result, are (B, tokens, heads, channels)."""
    suits = prefers_others_to_mkl(query) and query.shape[1] >= MIN_TOKENS and query.shape[3] % ROWS == 0
    if suits and query.dtype == key.dtype == value.dtype and fastest_entry("differentiate_densely", query.dtype):
        return _Attention.apply(query, key, value)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = map(_by_token, (query, key, value))
        output, log_total = (query.new_empty(shape, dtype=torch.float32) for shape in (query.shape, keys.shape[:3]))
        factors = {"query_by_token": queries, "key_by_token": keys, "value_by_channel": _by_channel(values)}
        _run("attend_densely", query, output=output, log_total=log_total.zero_(), **factors)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_total)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        *parts, output, log_total = ctx.saved_tensors
        factors: dict[str, Tensor] = {}
        for name, factor in zip(_FACTORS, map(_by_token, (*parts, grad)), strict=True):
            factors |= {f"{name}_by_token": factor, f"{name}_by_channel": _by_channel(factor)}
        mean_grad = _by_token((grad.float() * output).sum(-1, keepdim=True))
        grads = {f"grad_{name}": log_total.new_empty(output.shape) for name in _FACTORS[:3]}
        _run("differentiate_densely", output, log_total=log_total, mean_grad=mean_grad, **factors, **grads)
        return tuple(result.to(output.dtype) for result in grads.values())


def _by_token(x: Tensor) -> Tensor:
    """(B, heads, padded tokens, channels)"""
    return F.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % ROWS)).contiguous()


def _by_channel(by_token: Tensor) -> Tensor:
    """With as many neighbouring tokens side by side as fill a word."""
    return by_token.unflatten(2, (-1, WORD_BYTES // by_token.itemsize)).transpose(3, 4).contiguous()


def _run(entry: str, like: Tensor, **tensors: Tensor) -> None:
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    job = _AttentionJob(
        *like.shape, tensors["log_total"].shape[2], scale=like.shape[3] ** -0.5 / math.log(2), **addresses
    )
    run_job(fastest_entry(entry, like.dtype), job)


class _DepthwiseJob(ctypes.Structure):
    """Mirrors `DepthwiseJob` in csrc/job.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "height", "width", "channels", "bands")),
        *((name, ctypes.c_void_p) for name in ("input", "grad_output", "sums")),
        ("next_task", ctypes.c_int64),
    )


def depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x` and the result are (B, H, W, C), and `weight` is (C, 1, 7, 7)."""
    learns = torch.is_grad_enabled() and weight.requires_grad and weight.dtype == torch.float32
    if learns and may_take_fast_paths(x) and len(weight) % LANES == 0 and fastest_entry("correlate_depthwise"):
        return _ParameterGradients.apply(_convolve(x, weight.detach(), bias.detach()), x, weight, bias)
    return _convolve(x, weight, bias)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=MARGIN, groups=len(weight)).permute(0, 2, 3, 1)


class _ParameterGradients(torch.autograd.Function):
    """Passes on a convolution's result, and differentiates its detached parameters. oneDNN does both or neither."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return result.detach()  # no longer a view, so a hook can change it

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded = F.pad(ctx.saved_tensors[0].float(), (0, 0, *[MARGIN] * 4)).contiguous()
        rows = grad.float().contiguous()
        sums = rows.new_zeros(len(rows) * BANDS, SIDE, SIDE, rows.shape[3])
        job = _DepthwiseJob(*rows.shape, BANDS, *(tensor.data_ptr() for tensor in (padded, rows, sums)))
        run_job(fastest_entry("correlate_depthwise"), job)
        return grad, None, sums.sum(0).permute(2, 0, 1)[:, None].contiguous(), rows.sum((0, 1, 2))
