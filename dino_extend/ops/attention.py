"""The registered op `dino_extend::deformable_attention` with its backward op, and the choice of back end."""

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dino_extend.core.display import notice
from dino_extend.ops import cpu, reference
from dino_extend.ops.reference import TOLERANCES, Kernel, LevelShapes, measure_errors


class Backend(NamedTuple):
    name: str
    kernel: Kernel


REFERENCE = Backend("reference", reference)


def backend_name(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """What runs attention there: "triton", "cpu-avx512", "cpu-avx2", "cpu-baseline" or "reference"."""
    return choose_backend(_with_index(device), dtype).name


def check_kernel(device: torch.device | str, dtype: torch.dtype = torch.float32) -> dict[str, float]:
    """The largest errors of the device's own kernel, to hold against TOLERANCES. Raises if it cannot run."""
    device = _with_index(device)
    kernel = _load_triton() if device.type == "cuda" else cpu.load_kernels()[-1]
    return measure_errors(kernel, device, dtype)


def choose_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype in TOLERANCES and device.type == "cpu":
        return _cpu_backend()
    if dtype in TOLERANCES and device.type == "cuda":
        return _cuda_backend(device, dtype)
    return REFERENCE


@functools.cache
def _cpu_backend() -> Backend:
    try:
        kernel = cpu.load_kernels()[-1]
    except OSError as error:
        notice(
            f"Deformable attention is on the slow path, because its CPU kernel is not available: {error}. "
            "To fix this, install a C compiler (gcc or clang), then install dino-extend again with pip's "
            "--force-reinstall --no-deps --no-cache-dir."
        )
        return REFERENCE
    return Backend(f"cpu-{kernel.instruction_set}", kernel)


@functools.cache
def _cuda_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    try:
        kernel = _load_triton()
        errors = measure_errors(kernel, device, dtype)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, which are checked again at the next call
    except Exception as error:  # Triton, its compilers and the driver each raise their own kinds
        cause = (
            f"could not run ({type(error).__name__}: {error}). "
            "They need the triton package that goes with your PyTorch, a C compiler and Python's headers"
        )
    else:
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] <= TOLERANCES[dtype]:
            return Backend("triton", kernel)
        cause = f"failed their check ({worst} is off by {errors[worst]:.1e}). Try another version of PyTorch"
    notice(f"Deformable attention is on the slow path for {dtype} on {device}, because the Triton kernels {cause}.")
    return REFERENCE


def _load_triton() -> Kernel:
    return import_module("dino_extend.ops.cuda")


def _with_index(device: torch.device | str) -> torch.device:
    """The device as a tensor would name it: "cuda" becomes "cuda:0"."""
    return torch.empty(0, device=device).device


def deformable_attention(
    value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor
) -> Tensor:
    """For each query and head, the weighted sum of bilinear samples from all levels.

    Args:
        value: (B, S, M, D), the pixels of all levels, row by row, for M heads of D channels.
        level_shapes: (height, width) of each of the L levels.
        offsets: (B, Q, M, L, P, 2). A point lies at `anchors[..., :2] + offsets * anchors[..., 2:]`, as (x, y) in
            0..1. One that is outside or not finite samples zero.
        logits: (B, Q, M, L, P). The weights are their softmax over all L * P points.
        anchors: (B, Q, L, 4) in float32. They get no gradient.

    Returns:
        (B, Q, M * D) in the type of `value`. The arithmetic is in float32, or float64 for such a `value`.
    """
    level_sizes = [side for shape in level_shapes for side in shape]
    return _forward(value, level_sizes, offsets, logits, anchors.detach())


@torch.library.custom_op("dino_extend::deformable_attention", mutates_args=())
def _forward(value: Tensor, level_sizes: Sequence[int], offsets: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
    level_shapes = _checked_levels(value, level_sizes, offsets, logits, anchors)
    if value.numel() == 0 or logits.numel() == 0:
        return value.new_zeros(_output_shape(value, logits))
    kernel = choose_backend(value.device, value.dtype).kernel
    return _like(value, kernel.forward(value, level_shapes, offsets, logits, anchors))


@torch.library.custom_op("dino_extend::deformable_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor, value: Tensor, level_sizes: Sequence[int], offsets: Tensor, logits: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    level_shapes = _checked_levels(value, level_sizes, offsets, logits, anchors)
    _check_tensor("grad_output", grad_output, _output_shape(value, logits), value.device)
    if value.numel() == 0 or logits.numel() == 0:
        return value.new_zeros(value.shape), offsets.new_zeros(offsets.shape), logits.new_zeros(logits.shape)
    kernel = choose_backend(value.device, value.dtype).kernel
    grad_value, grad_offsets, grad_logits = kernel.backward(grad_output, value, level_shapes, offsets, logits, anchors)
    return _like(value, grad_value), _like(offsets, grad_offsets), _like(logits, grad_logits)


@_forward.register_fake
def _fake_forward(
    value: Tensor, level_sizes: Sequence[int], offsets: Tensor, logits: Tensor, anchors: Tensor
) -> Tensor:
    return value.new_empty(_output_shape(value, logits))


@_backward.register_fake
def _fake_backward(
    grad_output: Tensor, value: Tensor, level_sizes: Sequence[int], offsets: Tensor, logits: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return value.new_empty(value.shape), offsets.new_empty(offsets.shape), logits.new_empty(logits.shape)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    value, ctx.level_sizes, *others = inputs
    ctx.save_for_backward(value, *others)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    value, *others = ctx.saved_tensors
    grad_value, grad_offsets, grad_logits = _backward(grad_output, value, ctx.level_sizes, *others)
    return grad_value, None, grad_offsets, grad_logits, None


_forward.register_autograd(_differentiate, setup_context=_save_inputs)


def _output_shape(value: Tensor, logits: Tensor) -> tuple[int, int, int]:
    return value.shape[0], logits.shape[1], value.shape[2] * value.shape[3]


def _like(given: Tensor, result: Tensor) -> Tensor:
    return result.to(given.dtype).contiguous()


def _checked_levels(
    value: Tensor, level_sizes: Sequence[int], offsets: Tensor, logits: Tensor, anchors: Tensor
) -> LevelShapes:
    """The levels as pairs, once all shapes are seen to agree: the kernels trust them for every address."""
    if value.dim() != 4 or logits.dim() != 5:
        raise ValueError(f"value needs 4 dimensions and logits 5, but they have {value.dim()} and {logits.dim()}")
    level_shapes = list(zip(level_sizes[::2], level_sizes[1::2], strict=True))
    if any(side < 1 for side in level_sizes):
        raise ValueError(f"level_shapes must be positive, but are {level_shapes}")
    batch, _, heads, channels = value.shape
    queries, levels, points = logits.shape[1], len(level_shapes), logits.shape[4]
    pixels = sum(height * width for height, width in level_shapes)
    _check_tensor("value", value, (batch, pixels, heads, channels), value.device)
    _check_tensor("logits", logits, (batch, queries, heads, levels, points), value.device)
    _check_tensor("offsets", offsets, (batch, queries, heads, levels, points, 2), value.device)
    _check_tensor("anchors", anchors, (batch, queries, levels, 4), value.device)
    return level_shapes


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device or not tensor.is_floating_point():
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be floating point of shape {shape} on {device}, but is {found}")
