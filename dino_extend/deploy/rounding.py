"""Half precision as a GPU has it, on a CPU."""

from typing import TYPE_CHECKING

from dino_extend.deploy.precision import FLOAT, FLOAT16, has_half_tensors, widened
from dino_extend.extras import require

if TYPE_CHECKING:
    from onnx import ModelProto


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
