"""Compare PyTorch's two ONNX exporters on our models: the tracing one, which `export` uses, and the dynamo one.

    pip install onnxscript
    python scripts/bench_exporters.py [MODEL ...]

A model is `toy`, `exact` (the toy with an add-on), `peoplenet` (its architecture with random weights, at 320 x 192) or
a family of transformers (tiny, with random weights). Both exporters are asked for opset 17, a dynamic batch and the
plugin node, and each graph is checked against PyTorch at a batch of three. For the dynamo exporter, the calls in our
DINO that would fix its batch are replaced.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import onnx.version_converter
import torch
from bench_export import random_detector
from bench_step import PEOPLENET

from dino_extend import load, toy
from dino_extend.checkpoint.detector import extended_to_train
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes, with_add_ons
from dino_extend.core.display import text_table
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy import graph
from dino_extend.deploy.metadata import INPUT, OUTPUTS, ExportMetadata, Size, describe
from dino_extend.deploy.parity import check_parity
from dino_extend.models import Detector
from dino_extend.models.add_ons.config import AddOnConfig, DenseConfig
from dino_extend.models.dino import decoder, encoder
from dino_extend.models.tracing import fixed_grids
from dino_extend.models.transformers.families import FAMILIES
from dino_extend.ops.onnx_plugin import DOMAIN, PLUGIN
from dino_extend.spec import ModelSpec

MODELS = ["toy", "exact", "peoplenet", *FAMILIES]
HEADERS = ["Model", "Exporter", "CPU s", "Opset", "Nodes", "Plugin nodes", "Against PyTorch"]


def plugin_node(value: Any, level_sizes: Sequence[int], offsets: Any, logits: Any, anchors: Any) -> Any:
    from onnxscript import ir
    from onnxscript import opset18 as op
    from onnxscript.values import Op, Opset

    shapes = torch.tensor(level_sizes, dtype=torch.int32).view(-1, 2)
    starts = torch.tensor([0, *accumulate(shapes.prod(1).tolist()[:-1])], dtype=torch.int32)
    anchors = op.Unsqueeze(anchors, [2, 4])
    locations = op.Add(op.Slice(anchors, [0], [2], [5]), op.Mul(offsets, op.Slice(anchors, [2], [4], [5])))
    weights = op.Reshape(op.Softmax(op.Reshape(logits, [0, 0, 0, -1]), axis=3), op.Shape(logits))
    constants = (op.Constant(value=ir.tensor(each.numpy())) for each in (shapes, starts))
    plugin = Op(Opset(DOMAIN, 1), PLUGIN, _plugin_schema())
    return op.Reshape(plugin(value, *constants, locations, weights, name=PLUGIN, version="1", namespace=""), [0, 0, -1])


def _plugin_schema() -> onnx.defs.OpSchema:
    schema = onnx.defs.OpSchema
    inputs = {"value": "T", "shapes": "I", "starts": "I", "locations": "T", "weights": "T"}
    return schema(
        PLUGIN,
        DOMAIN,
        1,
        inputs=[schema.FormalParameter(*each) for each in inputs.items()],
        outputs=[schema.FormalParameter("attended", "T")],
        type_constraints=[("T", ["tensor(float)"], ""), ("I", ["tensor(int32)"], "")],
        attributes=[schema.Attribute(name, schema.AttrType.STRING) for name in ("name", "version", "namespace")],
    )


def symbolic_length(items: Any) -> int:
    """`len` would make the batch a constant, which is our code's doing and not the exporter's."""
    return items.shape[0] if isinstance(items, torch.Tensor) else len(items)


def symbolic_take_along_dim(values: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    """PyTorch's own also makes the batch a constant."""
    return values.gather(dim, indices.expand(*values.shape[:dim], -1, *values.shape[dim + 1 :]))


@torch.no_grad()
def with_dynamo(detector: Detector, metadata: ExportMetadata, size: Size) -> onnx.ModelProto:
    example = torch.zeros(2, 3, size[1], size[0])  # it takes a batch of one for a constant
    with (
        fixed_grids(detector, example[:1]),
        patch.object(encoder, "len", symbolic_length, create=True),
        patch.object(decoder, "len", symbolic_length, create=True),
        patch.object(torch.Tensor, "take_along_dim", symbolic_take_along_dim),
    ):
        program = torch.onnx.export(
            graph._Exported(detector, metadata.added_background).eval(),
            (example,),
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_shapes=({0: graph.BATCH},),
            opset_version=graph.OPSETS[0],
            custom_translation_table={torch.ops.dino_extend.deformable_attention.default: plugin_node},
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    with suppress(RuntimeError):  # the exporter tries this before it has folded the constants
        model = onnx.version_converter.convert_version(model, graph.OPSETS[0])
    onnx.helper.set_model_props(model, metadata.to_properties())
    return model


def make(name: str) -> tuple[Detector, Size]:
    if name == "peoplenet":
        return random_detector(PEOPLENET), (320, 192)
    if name == "toy":
        return load(toy.DETECTOR), (64, 64)
    if name == "exact":
        grown = add_classes(open_checkpoint(toy.DETECTOR), ["new"])
        config = AddOnConfig("new", DenseConfig(), (2,), grown.metadata.preprocessing)
        return extended_to_train(with_add_ons(grown, [(config, {})]), ModelSpec()), (64, 64)
    from bench_families import write_random_model

    with tempfile.TemporaryDirectory() as folder:
        write_random_model(name, Path(folder))
        return load(folder), (64, 64)


def measure(exporter: Callable[..., onnx.ModelProto], detector: Detector, size: Size) -> list[object]:
    metadata, start = describe(detector, Preprocessing(stretch_to=size), "", fp16=False), time.process_time()
    cells: list[object] = []
    try:
        model = exporter(detector, metadata, size)
        operators = [node.op_type for node in model.graph.node if node.op_type != "Constant"]
        opset = next(entry.version for entry in model.opset_import if not entry.domain)
        cells = [f"{time.process_time() - start:.1f}", opset, len(operators), operators.count(PLUGIN)]
        parity = check_parity(detector, model, [torch.randn(3, 3, size[1], size[0])])
        return [*cells, "agrees" if parity.ok() else parity]
    except Exception as error:  # an exporter may raise anything
        return [*(cells or [""] * 4), f"fails: {' '.join(str(error.__cause__ or error).split())[:100]}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    names = parser.parse_args().models or MODELS
    if unknown := set(names) - set(MODELS):
        parser.error(f"{min(unknown)} is not one of {', '.join(MODELS)}")
    logging.disable()
    warnings.simplefilter("ignore")
    rows = []
    for name in names:
        detector, size = make(name)
        for title, exporter in (("tracing", graph.trace), ("dynamo", with_dynamo)):
            rows.append([name, title, *measure(exporter, detector, size)])
    print(text_table(HEADERS, rows))


if __name__ == "__main__":
    main()
