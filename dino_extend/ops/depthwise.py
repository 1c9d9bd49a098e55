"""ConvNeXt's 7 x 7 depthwise convolution. oneDNN has no fast code for its weight gradient, so a C kernel takes that."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.ops.cpu import fastest_entry, run_job
from dino_extend.ops.products import may_take_fast_paths

SIDE, MARGIN = 7, 3
LANES = 16  # the widest kernel takes channels this many at a time
BANDS = 16  # tasks a picture


class _Job(ctypes.Structure):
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
        job = _Job(*rows.shape, BANDS, *(tensor.data_ptr() for tensor in (padded, rows, sums)))
        run_job(fastest_entry("correlate_depthwise"), job)
        return grad, None, sums.sum(0).permute(2, 0, 1)[:, None].contiguous(), rows.sum((0, 1, 2))
