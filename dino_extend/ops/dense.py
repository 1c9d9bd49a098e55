"""Self-attention among a backbone's tokens. PyTorch's kernel runs on MKL, so where that is slow, ours takes over."""

import ctypes
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.ops import products
from dino_extend.ops.cpu import fastest_entry, run_job

FEWEST_TOKENS = 128
ROWS = 8  # the kernels take tokens and channels this many at a time
WORD_BYTES = 4

_FACTORS = ("query", "key", "value", "grad_output")
_FLOATS = ("log_total", "mean_grad", "output", "grad_query", "grad_key", "grad_value")


class _Job(ctypes.Structure):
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
    suits = products.prefers_others_to_mkl(query) and query.shape[1] >= FEWEST_TOKENS and query.shape[3] % ROWS == 0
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
    job = _Job(*like.shape, tensors["log_total"].shape[2], scale=like.shape[3] ** -0.5 / math.log(2), **addresses)
    run_job(fastest_entry(entry, like.dtype), job)
