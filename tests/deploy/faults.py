"""A project around the toy detector, and faults to plant in its export."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import dino_extend
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.deploy.graph import trace
from dino_extend.deploy.metadata import describe, read_metadata
from dino_extend.toy import DETECTOR, OLD_CLASSES
from dino_extend.toy.scenes import write_scenes

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
helper, numpy_helper = onnx.helper, onnx.numpy_helper

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@dataclass
class Project:
    folder: Path
    spec: dict
    onnx: Path

    def verify(self, model=None, overrides=(), **options):
        return dino_extend.verify(DETECTOR, model or self.onnx, self.spec, overrides, **options)

    def changed(self, path, *faults):
        model = onnx.load(self.onnx)
        for fault in faults:
            fault(model)
        onnx.save(model, path)
        return path


def toy_project(folder, images):
    source = write_scenes(folder / "scenes", images, seed=5, labelled=OLD_CLASSES)
    spec = {"results_dir": str(folder / "results"), "dataset": {"test_data_sources": source}}
    return Project(folder, spec, dino_extend.export(spec, checkpoint=DETECTOR, output=folder / "toy.onnx").onnx_file)


def plugin_form(path, *changes, checkpoint=DETECTOR, size=(64, 64)):
    """Sooner than `export` would write it, as it is traced once and not checked."""
    model = deepcopy(_traced(checkpoint, size))
    for change in changes:
        change(model)
    onnx.save(model, path)
    return path


@cache
def _traced(path, size):
    checkpoint = open_checkpoint(path)
    detector, preprocessing = build_detector(checkpoint), replace(checkpoint.metadata.preprocessing, stretch_to=size)
    return trace(detector, describe(detector, preprocessing, checkpoint.fingerprint, fp16=False), size)


def titles(result):
    return [cause.title for cause in result.causes]


def report(result):
    return json.loads(result.report_file.with_suffix(".json").read_bytes())


def as_taos(model):
    """No metadata, and outputs of undeclared size."""
    del model.metadata_props[:]
    for output in model.graph.output:
        for side in output.type.tensor_type.shape.dim[1:]:
            side.dim_param = "unknown"


def metadata(**changes):
    def fault(model):
        stored = read_metadata({entry.key: entry.value for entry in model.metadata_props})
        updates = {key: value(stored) if callable(value) else value for key, value in changes.items()}
        helper.set_model_props(model, replace(stored, **updates).to_properties())

    return fault


def before(op, value, **attributes):
    """An operator with one constant, between the input and the graph."""

    def fault(model):
        name = _constant(model, value)
        for node in model.graph.node:
            node.input[:] = [f"{name}_out" if each == "inputs" else each for each in node.input]
        model.graph.node.insert(0, helper.make_node(op, ["inputs", name], [f"{name}_out"], **attributes))

    return fault


def after(output, op, value, **attributes):
    def fault(model):
        name = _constant(model, value)
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [f"{name}_in" if each == output else each for each in names]
        model.graph.node.append(helper.make_node(op, [f"{name}_in", name], [output], **attributes))

    return fault


def columns(*order):
    return after("pred_logits", "Gather", list(order), axis=2)


def normalising(model):
    """The graph takes pixels from 0 to 255."""
    before("Div", 255 * STD[:, None, None])(model)
    before("Sub", 255 * MEAN[:, None, None])(model)


def overflowing(model):
    """A layer in FP16 whose values pass 65,504."""
    before("Div", 1e5)(model)
    before("Mul", 1e5)(model)
    scaled = model.graph.node[0].output[0]
    model.graph.node[0].output[0] = "large"
    model.graph.node.insert(1, helper.make_node("Cast", ["large"], ["half"], to=onnx.TensorProto.FLOAT16))
    model.graph.node.insert(2, helper.make_node("Cast", ["half"], [scaled], to=onnx.TensorProto.FLOAT))


def _constant(model, value):
    array = np.asarray(value)
    name = f"planted_{len(model.graph.initializer)}"
    array = array.astype(np.float32) if array.dtype.kind == "f" else array
    model.graph.initializer.append(numpy_helper.from_array(array, name))
    return name
