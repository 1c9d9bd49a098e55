"""Launches the Triton kernels. Importing this needs Triton."""

from typing import Any

import torch
import triton
from torch import Tensor

from dino_extend.ops.reference import Gradients, LevelShapes
from dino_extend.ops.triton_kernels import backward_kernel, forward_kernel

# Rows times channels in one program: four numbers, one vector load, for each of its 128 threads.
TILE = 512


def forward(value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor) -> Tensor:
    value, offsets, logits = _in_one_type(value, offsets, logits)
    batch, _, heads, channels = value.shape
    output = value.new_empty(batch, logits.shape[1], heads * channels)
    _launch(forward_kernel, value, level_shapes, offsets, logits, anchors, output)
    return output


def backward(
    grad_output: Tensor, value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor
) -> Gradients:
    value, offsets, logits = _in_one_type(value, offsets, logits)
    grads = torch.zeros_like(value, dtype=torch.float32), torch.empty_like(offsets), torch.empty_like(logits)
    grad_output = grad_output.to(value.dtype).contiguous()
    _launch(backward_kernel, value, level_shapes, offsets, logits, anchors, grad_output, *grads)
    return grads


def _in_one_type(*tensors: Tensor) -> list[Tensor]:
    """Mixed types become float32, and so does bfloat16 on a GPU that lacks it."""
    dtype = tensors[0].dtype
    mixed = any(tensor.dtype != dtype for tensor in tensors)
    if mixed or (dtype == torch.bfloat16 and not _has_bfloat16(tensors[0].device)):
        dtype = torch.float32
    return [tensor.to(dtype).contiguous() for tensor in tensors]


def _has_bfloat16(device: torch.device) -> bool:
    """Also true for the CPU, where Triton's interpreter runs the kernels."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def _launch(
    kernel: Any,
    value: Tensor,
    level_shapes: LevelShapes,
    offsets: Tensor,
    logits: Tensor,
    anchors: Tensor,
    *others: Tensor,
) -> None:
    batch, pixels, heads, channels = value.shape
    _, queries, _, levels, points = logits.shape
    rows = batch * queries * heads
    heights, widths = (tuple(map(float, sides)) for sides in zip(*level_shapes, strict=True))
    block_channels = triton.next_power_of_2(channels)
    block_rows = max(1, TILE // block_channels)
    grid = (triton.cdiv(rows, block_rows),)  # only the first axis may exceed 65,535
    with torch.cuda.device_of(value):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](
            value, offsets, logits, anchors.float().contiguous(), *others,
            heights, widths, rows, queries, pixels,
            HEADS=heads, CHANNELS=channels, LEVELS=levels, POINTS=points,
            BLOCK_ROWS=block_rows, BLOCK_CHANNELS=block_channels, BLOCK_COUNT=triton.next_power_of_2(levels * points),
        )  # fmt: skip
