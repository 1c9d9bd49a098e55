"""The registered op `dino_extend::deformable_attention` and its backward op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dino_extend.ops.backends import choose_backend
from dino_extend.ops.reference import LevelShapes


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
