"""How precisely an ONNX graph stores its weights and computes."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np

from dino_extend.deploy.interface import Precision
from dino_extend.extras import require

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, TensorProto

FLOAT, FLOAT16 = 1, 10  # ONNX's element types
_QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}


def precision_of(model: "ModelProto") -> Precision:
    """The lowest that it uses."""
    if any(node.op_type in _QUANTISED for node in model.graph.node):
        return "INT8"
    return "FP16" if has_half_tensors(model) else "FP32"


def has_half_tensors(model: "ModelProto") -> bool:
    return any(tensor.data_type == FLOAT16 for tensor in _tensors(model)) or bool(_casts_to_half(model))


def widened(model: "ModelProto") -> "ModelProto":
    """A copy that computes in FP32. What is left of FP16 is the rounding of the weights."""
    arrays, wide = require("onnx").numpy_helper, deepcopy(model)
    for tensor in _tensors(wide):
        if tensor.data_type == FLOAT16:
            tensor.CopyFrom(arrays.from_array(arrays.to_array(tensor).astype(np.float32), tensor.name))
    for cast in _casts_to_half(wide):
        cast.i = FLOAT
    for value in (*wide.graph.input, *wide.graph.output, *wide.graph.value_info):
        if value.type.tensor_type.elem_type == FLOAT16:
            value.type.tensor_type.elem_type = FLOAT
    return wide


def has_rounded_weights(model: "ModelProto") -> bool:
    """Whether its FP32 weights have been through FP16."""
    to_array = require("onnx").numpy_helper.to_array
    return fit_in_half(to_array(tensor) for tensor in model.graph.initializer if tensor.data_type == FLOAT)


def fit_in_half(arrays: Iterable[np.ndarray]) -> bool:
    with np.errstate(over="ignore"):
        return all((array == array.astype(np.float16)).all() for array in arrays if array.ndim > 1)


def _tensors(model: "ModelProto") -> Iterator["TensorProto"]:
    yield from model.graph.initializer
    yield from (attribute.t for node in model.graph.node for attribute in node.attribute if attribute.HasField("t"))


def _casts_to_half(model: "ModelProto") -> list["AttributeProto"]:
    casts = (attribute for node in model.graph.node if node.op_type == "Cast" for attribute in node.attribute)
    return [attribute for attribute in casts if attribute.name == "to" and attribute.i == FLOAT16]
