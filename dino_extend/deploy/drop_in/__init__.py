"""A drop-in file: an ONNX base and its add-ons as one graph, with the base's inputs and its layout of outputs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import cast

import safetensors.torch

from dino_extend.checkpoint.detector import build_detector, build_extended
from dino_extend.checkpoint.layouts.opaque import FACTS, Onnx
from dino_extend.checkpoint.metadata import METADATA_KEY
from dino_extend.checkpoint.onnx.drop_in import DROP_IN_KEY, Record, digest_of
from dino_extend.checkpoint.onnx.stated import NAMES_KEY
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, save_checkpoint
from dino_extend.core.classes import LABELS_FILE, display_names
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import refuse_to_overwrite, write_together
from dino_extend.core.onnx_files import inputs_of, is_onnx, opset_of, properties_of
from dino_extend.core.progress import working
from dino_extend.deploy.drop_in import graphs
from dino_extend.deploy.drop_in.check import check_joined, joiner_inputs, samples
from dino_extend.deploy.drop_in.rows import Joiner
from dino_extend.models.opaque.extended import ExtendedOpaque
from dino_extend.models.opaque.graph import Graph, GraphBase, GraphFacts
from dino_extend.spec.base import is_class_file

MAX_BYTES = 2**31 - 1  # protobuf's


def save_model(checkpoint: Checkpoint, path: Path, classes: ClassesSource | None = None) -> list[Path]:
    """A drop-in file if `path` ends in .onnx, and otherwise a checkpoint. Returns what it wrote, the model first.

    `classes` is what named the base, which may be a file that must stay.
    """
    if not is_onnx(path):
        save_checkpoint(checkpoint, path)
        return [path]
    graph, names = cast(Onnx, checkpoint.layout).graph, display_names(checkpoint.metadata.classes)
    beside = {_labels_file(path): "".join(f"{name}\n" for name in names).encode()}  # most clients read none in the file
    if isinstance(classes, str | Path) and is_class_file(str(classes), Path()):
        refuse_to_overwrite(_labels_file(path), [Path(classes)])
    write_together({path: _serialised(checkpoint, graph), **beside})
    return [path, *beside]


def client_advice(checkpoint: Checkpoint, path: Path) -> str:
    """What a program that ran the base must change to run this file, and the licence that it keeps."""
    if not (is_onnx(path) and isinstance(checkpoint.layout, Onnx)):
        return ""
    graph = checkpoint.layout.graph
    advice = graph.layout.advice.format(labels=_labels_file(path), count=checkpoint.num_classes)
    licence = f"It keeps the base's licence: {graph.facts.licence}." if graph.facts.licence else ""
    return " ".join(filter(None, [f"{path.name} has the base's inputs and its layout of outputs.", advice, licence]))


def _labels_file(path: Path) -> Path:
    return path.with_suffix(f".{LABELS_FILE}")


@working("Writing the ONNX file")
def _serialised(checkpoint: Checkpoint, graph: Graph) -> bytes:
    if checkpoint.metadata.add_ons:
        return _joined(checkpoint, graph)
    build_detector(checkpoint)  # which refuses any edit but new names
    model = graph.parsed()
    require("onnx").helper.set_model_props(model, _properties(properties_of(model), checkpoint, graph.facts))
    return model.SerializeToString()


def _joined(checkpoint: Checkpoint, graph: Graph) -> bytes:
    onnx, extended, facts = require("onnx"), cast(ExtendedOpaque, build_extended(checkpoint)), graph.facts
    base, joiner = cast(GraphBase, extended.base), Joiner(extended, graph)
    model = graphs.in_opset(graph.parsed(), graphs.least_opset(joiner), graph.source)
    if opset_of(model) > (own_opset := opset_of(graph.parsed())):
        notice(f"The add-ons raise the opset from {own_opset} to {opset_of(model)}. Check that your runtime reads it.")
    is_half = any(each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for each in inputs_of(model))
    cases = [joiner_inputs(joiner, base.session, images, is_half) for images in samples(facts)]
    part = graphs.traced(joiner, cases[0], opset_of(model), graph.source)
    if len(graph.serialised) + part.ByteSize() > MAX_BYTES:
        raise DinoExtendError(f"{graph.source} and its add-ons pass ONNX's limit of 2 GB. Run them with --add-on.")

    lengths = {name: len(getattr(model.graph, name)) for name in ("node", "initializer")}
    declared = [output.SerializeToString() for output in model.graph.output]
    renamed = graphs.append(model, part, [*graph.layout.inputs, *facts.outputs, *base.map_names], facts.outputs)
    before, after = cases[0][len(graph.layout.inputs) :], joiner.requires_grad_(False)(*cases[0])
    graphs.declare_outputs(model, *(dict(zip(facts.outputs, each, strict=False)) for each in (before, after)))

    joined = replace(facts, query_sets=joiner.query_sets())
    own = {key: value for key, value in properties_of(model).items() if key != DROP_IN_KEY}
    record = Record(
        digest=digest_of(model),
        facts=FACTS.dump_python(joined, mode="json"),
        base_facts=FACTS.dump_python(facts, mode="json"),
        base_lengths=lengths,
        base_outputs=declared,
        base_properties=own,
        renamed=renamed,
        metadata=checkpoint.metadata.to_stored(),
        tensors=safetensors.torch.save({key: one.contiguous().clone() for key, one in checkpoint.tensors.items()}),
    )
    onnx.helper.set_model_props(model, _properties(own, checkpoint, joined) | {DROP_IN_KEY: record.to_json()})
    result = Graph(joined, model.SerializeToString(), graph.source)
    check_joined(result, joiner, cases)
    return result.serialised


def _properties(own: dict[str, str], checkpoint: Checkpoint, facts: GraphFacts) -> dict[str, str]:
    """The base's, with the names as Ultralytics stores them. The entry of an export of ours is kept in step."""
    names = display_names(checkpoint.metadata.classes)
    properties = own | {NAMES_KEY: str(dict(enumerate(names)))}
    if METADATA_KEY in own:
        sets = FACTS.dump_python(facts, mode="json")["query_sets"]
        changes = {"classes": names, "query_sets": sets, "thresholds": checkpoint.metadata.thresholds}
        properties[METADATA_KEY] = json.dumps(json.loads(own[METADATA_KEY]) | changes, ensure_ascii=False)
    return properties
