"""Half precision for the heavy layers of an ONNX graph, much as autocast chooses them in training."""

import re
from typing import TYPE_CHECKING

import numpy as np

from dino_extend.extras import require

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# How many of each operator's first inputs are data, as opposed to shapes.
_HEAVY = {"Conv": 3, "Gemm": 3, "MatMul": 2}
_FOLLOWERS = {"Add": 2, "Relu": 1, "MaxPool": 1, "Reshape": 1, "Transpose": 1}  # half only after a half node
# Half precision cannot place a box or a sample to the pixel, or rank close scores. A node is named for its module.
_EXACT_MODULES = re.compile(r"/(sampling_offsets|position|proposals|box_head|class_head)(_\d+)?/")
_LARGEST = float(np.finfo(np.float16).max)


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
        too_large = any(np.abs(self._weights[name]).max(initial=0) > _LARGEST for name in data if name in self._weights)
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
