"""Traces the add-ons, and appends their graph to the base's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dino_extend.checkpoint.onnx.drop_in import rename_tensors
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import opset_of
from dino_extend.deploy.any_size import any_size
from dino_extend.deploy.drop_in.rows import Joiner
from dino_extend.deploy.drop_in.splicing import WithGaps, fill, gaps_in, graphs_in, port
from dino_extend.deploy.graph import ANTIALIAS_OPSET, OPSETS, to_onnx
from dino_extend.models.add_ons.dense import DenseAddOn
from dino_extend.models.tracing import fixed_grids
from dino_extend.ops.onnx_plugin import runnable

if TYPE_CHECKING:
    from onnx import ModelProto

DENSE_OPSET = 12  # which older runtimes, such as OpenCV's, ask for


def least_opset(joiner: Joiner) -> int:
    parts, own_size = list(joiner.model.parts()), joiner.model.input_size.size_text
    inner = [opset_of(base.graph.parsed()) for base in graphs_in(joiner)]
    resizes = any(not config.reads_base or config.input_size.size_text != own_size for config, _ in parts)
    if joiner.facts.has_free_size and resizes:
        return max([ANTIALIAS_OPSET, *inner])
    return DENSE_OPSET if all(isinstance(add_on, DenseAddOn) for _, add_on in parts) else max([OPSETS[0], *inner])


def in_opset(model: "ModelProto", opset: int, source: object) -> "ModelProto":
    """A file has one opset, so an older graph is restated in the newer one. It computes the same."""
    if opset_of(model) >= opset:
        return model
    onnx = require("onnx")
    try:
        converted = require("onnx.version_converter").convert_version(model, opset)
    except Exception as error:  # the converter's errors have no narrower class in common
        raise DinoExtendError(
            f"{source} has opset {opset_of(model)}, and cannot be converted to the {opset} that its add-ons need "
            f"({_cause(error)}). Export it again with opset {opset}."
        ) from error
    for field in ("input", "output", "value_info"):  # it fills in guesses of its own
        converted.graph.ClearField(field)
        getattr(converted.graph, field).extend(getattr(model.graph, field))
    onnx.helper.set_model_props(converted, {entry.key: entry.value for entry in model.metadata_props})
    least = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    converted.ir_version = max(model.ir_version, least)
    return converted


def traced(joiner: Joiner, examples: Sequence[Tensor], opset: int, source: object) -> "ModelProto":
    """With inputs `in0`, `in1` and so on, and outputs `out0` and so on. `examples` have a batch of one."""
    is_free, layout = joiner.facts.has_free_size, joiner.layout
    inputs = {}
    for at, example in enumerate(examples):
        free = {4: (2, 3), 3: (2 if layout.is_transposed else 1,)}.get(example.ndim, ()) if is_free else ()
        inputs[f"in{at}"] = (example, {0: "batch"} | {axis: f"in{at}_{axis}" for axis in free})
    outputs = {f"out{at}": {0: "batch"} for at in range(len(layout.outputs))}
    with _explained(source), torch.no_grad(), gaps_in(joiner) as gaps:
        if gaps:
            joiner(*examples)  # which gives them their examples
        for at, gap in enumerate(gaps):
            results = zip(gap.base.graph.facts.outputs, gap.results, strict=True)
            inputs |= {port(at, name): (example, {0: "batch"}) for name, example in results}
            outputs |= {port(at, name): {0: "batch"} for name in gap.feeds}
        with any_size() if is_free else fixed_grids(joiner, *examples):
            model = to_onnx(WithGaps(joiner, len(examples), gaps), inputs, outputs, min(opset, OPSETS[-1]))
    model = in_opset(runnable(model), opset, "The add-ons' graph")
    for at, graph in enumerate(gap.base.graph for gap in gaps):
        fill(model, at, in_opset(runnable(graph.parsed()), opset, graph.source))
    return model


def append(base: "ModelProto", part: "ModelProto", inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """`part` reads these tensors of `base`, and takes the names of its `outputs`. Returns what those are now called."""
    taken = {name.partition("/")[0] for node in base.graph.node for name in node.output}
    prefix = next(f"{name}/" for number in count(1) if (name := f"add_ons_{number}") not in taken)
    renamed = {name: f"{prefix}base/{name}" for name in outputs}
    rename_tensors(base, renamed)
    require("onnx.compose").add_prefix(part, prefix, inplace=True)
    links = {f"{prefix}in{at}": renamed.get(name, name) for at, name in enumerate(inputs)}
    rename_tensors(part, links | {f"{prefix}out{at}": name for at, name in enumerate(outputs)})
    base.graph.node.extend(part.graph.node)
    base.graph.initializer.extend(part.graph.initializer)
    base.ir_version = max(base.ir_version, 4)  # from which weights need not be listed as inputs
    return renamed


def declare_outputs(model: "ModelProto", before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    """Changes only the axes that have grown. A free one stays free, under a name that no inner tensor has."""
    for output in (output for output in model.graph.output if output.name in after):
        sides = zip(
            output.type.tensor_type.shape.dim, before[output.name].shape, after[output.name].shape, strict=False
        )
        for declared, old, new in sides:
            if old != new and declared.dim_value > 0:
                declared.dim_value = new
            elif old != new and declared.dim_param:
                declared.dim_param = f"{declared.dim_param} + {new - old}"


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except DinoExtendError:
        raise
    except Exception as error:  # an encoder from elsewhere may raise anything when it is traced
        raise DinoExtendError(
            f"PyTorch cannot export the add-ons of {source} ({_cause(error)}). They still run beside it, with --add-on."
        ) from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
