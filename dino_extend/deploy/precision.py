"""How precisely an ONNX graph stores its weights and computes."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np

from dino_extend.core.errors import require
from dino_extend.deploy.metadata import Precision

if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

FLOAT, FLOAT16 = 1, 10  # ONNX's element types
_QUANTISED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}

# How many of each operator's first inputs are data, as opposed to shapes.
_HEAVY = {"Conv": 3, "Gemm": 3, "MatMul": 2}
_FOLLOWERS = {"Add": 2, "Relu": 1, "MaxPool": 1, "Reshape": 1, "Transpose": 1}  # half only after a half node
# Half precision cannot place a box or a sample to the pixel, or rank close scores. A node is named for its module.
_EXACT_MODULES = re.compile(
    r"/(sampling_offsets|position|proposals|box_head|class_head|reference_points|integral|prototypes|refiner"
    r"|\w*(bbox|class|score)_(embed|head|predictor|labels_classifier)[.\d]*)(_\d+)?/"
)
_MAX_F16 = float(np.finfo(np.float16).max)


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


def to_half(model: "ModelProto") -> None:
    """Convert the plugin form in place. Norms, softmaxes, residual sums, sampling and the heads stay float32."""
    converter = _Converter(model)
    for node in model.graph.node:
        converter.add(node)
    used = {name for node in converter.nodes for name in node.input}
    weights = [tensor for tensor in (*model.graph.initializer, *converter.half_weights) if tensor.name in used]
    for field, values in ((model.graph.node, converter.nodes), (model.graph.initializer, weights)):
        del field[:]
        field.extend(values)


class _Converter:
    def __init__(self, model: "ModelProto") -> None:
        self._onnx = require("onnx")
        self._weights = {tensor.name: self._onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._half_outputs: set[str] = set()
        self._converted: set[str] = set()  # tensors that exist in both types
        self.nodes: list[NodeProto] = []
        self.half_weights: list = []

    def add(self, node: "NodeProto") -> None:
        count = self._half_inputs(node)
        node.input[:] = [self._typed(name, half=index < count) for index, name in enumerate(node.input)]
        if count:
            self._half_outputs.add(node.output[0])
        self.nodes.append(node)

    def _half_inputs(self, node: "NodeProto") -> int:
        """How many inputs become half: none for a node that stays as it is."""
        count = (_HEAVY | _FOLLOWERS).get(node.op_type, 0)
        data = node.input[:count]
        too_large = any(np.abs(self._weights[name]).max(initial=0) > _MAX_F16 for name in data if name in self._weights)
        if too_large or _EXACT_MODULES.search(node.name):
            return 0
        computed = {name for name in data if name not in self._weights}
        return count if node.op_type in _HEAVY or (computed and computed <= self._half_outputs) else 0

    def _typed(self, name: str, *, half: bool) -> str:
        """The name of this tensor in the type wanted, converted on first use."""
        if not name or half == (name in self._half_outputs):
            return name
        other = f"{name}_{'half' if half else 'float'}"
        if name not in self._converted:
            self._converted.add(name)
            if name in self._weights:
                self.half_weights.append(self._onnx.numpy_helper.from_array(self._weights[name].astype("f2"), other))
            else:
                to = self._onnx.TensorProto.FLOAT16 if half else self._onnx.TensorProto.FLOAT
                self.nodes.append(self._onnx.helper.make_node("Cast", [name], [other], other, to=to))
        return other


def with_explicit_rounding(model: "ModelProto") -> "ModelProto":
    """A float32 graph that rounds each tensor that was half, and so overflows where a GPU would.

    Left to itself, ONNX Runtime computes half nodes in float32 on a CPU and drops the casts between them.
    """
    if not has_half_tensors(model):
        return model
    onnx = require("onnx")
    typed = onnx.shape_inference.infer_shapes(model).graph
    halves = {value.name for value in (*typed.value_info, *typed.output) if value.type.tensor_type.elem_type == FLOAT16}
    wide, nodes = widened(model), []
    for node in wide.graph.node:
        rounded = [name for name in node.output if name in halves]
        node.output[:] = [f"{name}_unrounded" if name in halves else name for name in node.output]
        nodes.append(node)
        for name in rounded:
            nodes.append(onnx.helper.make_node("Cast", [f"{name}_unrounded"], [f"{name}_rounded"], to=FLOAT16))
            nodes.append(onnx.helper.make_node("Cast", [f"{name}_rounded"], [name], to=FLOAT))
    del wide.graph.node[:]
    wide.graph.node.extend(nodes)
    return wide
