"""INT8 for the accurate add-on's encoders, which take most of its size and time."""

import logging
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from dino_extend.core.errors import require

if TYPE_CHECKING:
    from onnx import ModelProto

# A node is named for its module. The heads after these layers place the boxes, and stay in float32.
_ENCODER_LAYERS = re.compile(r"/encoders\.\d+(_\d+)?/(vision|backbone)(_\d+)?/encoder(_\d+)?/")


def to_int8(model: "ModelProto") -> "ModelProto":
    """The encoders' products with their weights in INT8, by ONNX Runtime's dynamic quantisation."""
    onnx, library = require("onnx"), require("onnxruntime.quantization")
    chosen = [node.name for node in model.graph.node if node.op_type == "MatMul" and _ENCODER_LAYERS.search(node.name)]
    assert chosen, "an empty list would mean every node"
    properties, level = {entry.key: entry.value for entry in model.metadata_props}, logging.root.manager.disable
    with TemporaryDirectory() as folder:
        source, result = (Path(folder) / name for name in ("fp32.onnx", "int8.onnx"))
        onnx.save(model, source)
        try:
            logging.disable(logging.WARNING)  # its advice to preprocess the graph is for its own users
            # Weights of 7 bits, since a CPU without VNNI saturates on 8.
            options = {"per_channel": True, "reduce_range": True, "extra_options": {"MatMulConstBOnly": True}}
            library.quantize_dynamic(source, result, ["MatMul"], nodes_to_quantize=chosen, **options)
        finally:
            logging.disable(level)
        quantised = onnx.load(result)
    # The library rewrites each Gemm, and can transpose its weight under one name for each call of the layer.
    nodes = {node.output[0]: node for node in quantised.graph.node}
    del quantised.graph.node[:], quantised.graph.value_info[:]
    quantised.graph.node.extend(nodes.values())
    onnx.helper.set_model_props(quantised, properties)
    return quantised
