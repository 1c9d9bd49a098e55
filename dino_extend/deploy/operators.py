"""ONNX translations of the two operators of ours that PyTorch's exporter does not know."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Value
from torch.onnx import register_custom_op_symbolic, symbolic_helper, unregister_custom_op_symbolic

from dino_extend.deploy.plugin import DOMAIN, PLUGIN


@contextmanager
def translations(opset: int) -> Iterator[None]:
    """PyTorch's registry is global, so ours are in it only for the length of an export."""
    ours: dict[str, Any] = {
        "dino_extend::deformable_attention": _deformable_attention,
        "aten::take_along_dim": _take_along_dim,
    }
    for name, translation in ours.items():
        register_custom_op_symbolic(name, translation, opset)
    try:
        yield
    finally:
        for name in ours:
            unregister_custom_op_symbolic(name, opset)


@symbolic_helper.parse_args("v", "is", "v", "v", "v")
def _deformable_attention(
    g: Any, value: Value, level_sizes: list[int], offsets: Value, logits: Value, anchors: Value
) -> Value:
    """The plugin node, which takes finished locations and weights."""
    shapes = torch.tensor(level_sizes, dtype=torch.int32).view(-1, 2)
    starts = torch.tensor([0, *accumulate(shapes.prod(1).tolist()[:-1])], dtype=torch.int32)
    anchors = g.op("Unsqueeze", anchors, _constant(g, [2, 4]))  # (B, Q, 1, L, 1, 4)
    centres, units = g.op("Split", anchors, _constant(g, [2, 2]), axis_i=5, outputs=2)
    locations = g.op("Add", centres, g.op("Mul", offsets, units))
    last_two_joined = _constant(g, [0, 0, 0, -1])
    weights = g.op("Softmax", g.op("Reshape", logits, last_two_joined), axis_i=3)
    weights = g.op("Reshape", weights, g.op("Shape", logits))
    inputs = (value, _constant(g, shapes), _constant(g, starts), locations, weights)
    attended = g.op(f"{DOMAIN}::{PLUGIN}", *inputs, name_s=PLUGIN, version_s="1", namespace_s="")  # (B, Q, M, D)
    attended.setType(value.type().with_sizes([None] * 4))
    return g.op("Reshape", attended, _constant(g, [0, 0, -1]))


@symbolic_helper.parse_args("v", "v", "i")
def _take_along_dim(g: Any, values: Value, indices: Value, axis: int) -> Value:
    """GatherElements, once each input has been broadcast to the other on all axes but `axis`."""

    def expanded(tensor: Value, other: Any) -> Value:
        is_axis = torch.zeros(other.type().dim(), dtype=torch.bool)
        is_axis[axis] = True
        return g.op("Expand", tensor, g.op("Where", _constant(g, is_axis), _constant(g, [1]), g.op("Shape", other)))

    return g.op("GatherElements", expanded(values, indices), expanded(indices, values), axis_i=axis)


def _constant(g: Any, values: torch.Tensor | list[int]) -> Value:
    return g.op("Constant", value_t=torch.as_tensor(values))
