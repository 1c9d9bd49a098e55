"""Self-attention among a backbone's tokens. PyTorch's kernel runs on MKL, so where that is slow, ours goes forward."""

import ctypes
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.ops import products
from dino_extend.ops.cpu import CpuKernel, load_kernels
from dino_extend.ops.threads import run_on_threads

FEWEST_TOKENS = 512
ROWS = 4  # the kernel takes keys and channels this many at a time


class _Job(ctypes.Structure):
    """Mirrors `DenseJob` in csrc/job.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "tokens", "heads", "channels", "padded_tokens")),
        *((name, ctypes.c_void_p) for name in ("query", "key", "value", "output", "highest", "total")),
        ("scale", ctypes.c_float),
        ("next_task", ctypes.c_int64),
    )


def self_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All three, and the result, are (B, tokens, heads, channels)."""
    if products.avoids_mkl(query) and query.shape[1] >= FEWEST_TOKENS and query.shape[3] % ROWS == 0 and _kernel():
        return _Attention.apply(query, key, value)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


@functools.cache
def _kernel() -> CpuKernel | None:
    try:
        kernel = load_kernels()[-1]
    except OSError:  # deformable attention reports it
        return None
    return kernel if hasattr(kernel.library, "attend_densely_baseline") else None  # a checkout's build may be stale


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kernel, query = _kernel(), query.contiguous()
        assert kernel is not None
        padding = (0, 0, 0, -query.shape[1] % ROWS)
        keys, values = (F.pad(part.transpose(1, 2), padding).contiguous() for part in (key, value))
        output, (highest, total) = torch.empty_like(query), query.new_empty(2, *query.shape[:3])
        addresses = (tensor.data_ptr() for tensor in (query, keys, values, output, highest, total))
        job = _Job(*query.shape, keys.shape[2], *addresses, query.shape[3] ** -0.5 / math.log(2))
        entry = getattr(kernel.library, f"attend_densely_{kernel.instruction_set}")
        run_on_threads(entry, ctypes.byref(job), torch.get_num_threads())
        ctx.save_for_backward(query, key, value, output, highest * math.log(2) + total.log())
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        by_head = (tensor.transpose(1, 2) for tensor in (grad, *ctx.saved_tensors))
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*by_head, 0.0, False)
        return tuple(tensor.transpose(1, 2) for tensor in grads)
