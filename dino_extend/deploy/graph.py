"""From a detector to an ONNX graph with TAO's inputs and outputs."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, Value, nn
from torch.onnx import register_custom_op_symbolic, symbolic_helper, unregister_custom_op_symbolic

from dino_extend.core.detections import FILLER_LOGIT
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.deploy.any_size import any_size
from dino_extend.deploy.metadata import INPUT, OUTPUTS, ExportMetadata
from dino_extend.models import Detector
from dino_extend.models.tracing import fixed_grids
from dino_extend.ops.onnx_plugin import DOMAIN, PLUGIN

if TYPE_CHECKING:
    from onnx import ModelProto

BATCH = "batch"
OPSETS = range(17, 21)  # from the first with LayerNormalization to the last that the tracing exporter writes
ANTIALIAS_OPSET = 18

Axes = dict[int, str]  # the names of those whose length is free


class _Exported(nn.Module):
    def __init__(self, detector: Detector, added_background: bool) -> None:
        super().__init__()
        self.detector = detector
        self.added_background = added_background

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The exporter has just turned its log on, whatever `verbose` is, and on an error would print the whole graph.
        torch._C._jit_set_onnx_log_enabled(False)
        logits, boxes = self.detector(images)
        if self.added_background:
            logits = torch.cat([torch.full_like(logits[..., :1], FILLER_LOGIT), logits], dim=-1)
        return logits, boxes


def trace(detector: Detector, metadata: ExportMetadata, size: tuple[int, int], opset: int = OPSETS[0]) -> "ModelProto":
    """Traced at a batch of one of this (width, height), and open to any batch.

    If the metadata's preprocessing stretches, this is the plugin form. If not, the graph takes any size.
    """
    onnx, example = require("onnx"), torch.zeros(1, 3, size[1], size[0])
    is_fixed = metadata.preprocessing.stretch_to is not None
    axes = {0: BATCH} if is_fixed else {0: BATCH, 2: "input_height", 3: "input_width"}
    module = _Exported(detector, metadata.added_background)
    with _explained(size), torch.no_grad(), fixed_grids(detector, example) if is_fixed else any_size():
        model = to_onnx(module, {INPUT: (example, axes)}, {name: {0: BATCH} for name in OUTPUTS}, opset)
    queries = sum(each.size for each in metadata.query_sets)
    for output, width in zip(model.graph.output, (len(metadata.classes), 4), strict=True):
        output.CopyFrom(
            onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, [BATCH, queries, width])
        )
    del model.graph.value_info[:]  # the exporter's guesses around the plugin node, which later edits would outdate
    onnx.helper.set_model_props(model, metadata.to_properties())
    return model


def to_onnx(
    module: nn.Module, inputs: Mapping[str, tuple[Tensor, Axes]], outputs: Mapping[str, Axes], opset: int
) -> "ModelProto":
    """Each input has its example."""
    file = io.BytesIO()
    with warnings.catch_warnings(), translations(opset):
        warnings.simplefilter("ignore")  # the tracer warns about every shape; the parity check covers those
        # Deprecated, but the dynamo exporter cannot write our graphs in opset 17. So the export extra bounds torch.
        torch.onnx.export(
            module.eval(),
            tuple(example for example, _ in inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()} | dict(outputs),
            opset_version=opset,
            dynamo=False,
        )
    model = require("onnx").load_from_string(file.getvalue())
    for entry in model.opset_import:
        entry.version = opset  # the plugin's too, as in TAO's files
    return model


def fix_batch(model: "ModelProto", size: int) -> None:
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = size


@contextmanager
def _explained(size: tuple[int, int]) -> Iterator[None]:
    try:
        yield
    except DinoExtendError:
        raise
    except Exception as error:  # a backbone from elsewhere may raise anything when it is traced
        cause = str(error).strip().partition("\n")[0][:300]
        raise DinoExtendError(
            f"PyTorch cannot export this model at {size[0]} x {size[1]}: {cause}\n"
            "Try another input size or a higher export.opset_version, or replace that operator in your backbone."
        ) from error


@contextmanager
def translations(opset: int) -> Iterator[None]:
    """PyTorch's registry is global, so ours are in it only for the length of an export."""
    ours: dict[str, Any] = {
        "dino_extend::deformable_attention": _deformable_attention,
        "aten::take_along_dim": _take_along_dim,
        "aten::sort": _sort,
    }
    if opset >= ANTIALIAS_OPSET:
        ours |= {f"aten::_upsample_bi{mode}2d_aa": partial(_antialiased, mode=mode) for mode in ("linear", "cubic")}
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


def _sort(g: Any, values: Value, *options: Value) -> tuple[Value, Value]:
    """PyTorch's translation lacks the overload with `stable`, which TopK always is."""
    axis, descending = (symbolic_helper._parse_arg(option, "i") for option in options[-2:])
    count = g.op("Gather", g.op("Shape", values), _constant(g, [axis]))
    return g.op("TopK", values, count, axis_i=axis, largest_i=descending, outputs=2)


def _antialiased(g: Any, images: Value, size: Value, align_corners: Value, *_: Value, mode: str) -> Value:
    """Resize, with Pillow's filters and its handling of the edges."""
    if symbolic_helper._parse_arg(align_corners, "b") or symbolic_helper._is_none(size):
        raise NotImplementedError("an antialiased resize needs a size, and align_corners=False")
    sizes = g.op("Concat", g.op("Shape", images, end_i=2), size, axis_i=0)
    unused = symbolic_helper._optional_input_placeholder_tensor(g)
    filters = {"mode_s": mode, "antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
    return g.op("Resize", images, unused, unused, sizes, **filters)


def _constant(g: Any, values: torch.Tensor | list[int]) -> Value:
    return g.op("Constant", value_t=torch.as_tensor(values))
