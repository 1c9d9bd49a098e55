"""Opens an ONNX file as a checkpoint: someone else's export, or a drop-in file of ours."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dino_extend.checkpoint.layouts.opaque import stand_in_tensors
from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.onnx.drop_in import DROP_IN_KEY, digest_of, take_apart
from dino_extend.checkpoint.onnx.recognition import recognise
from dino_extend.core.classes import ClassesSource
from dino_extend.core.onnx_files import inputs_of, is_onnx, properties_of, read_onnx
from dino_extend.models.opaque.graph import Graph
from dino_extend.models.opaque.layouts import LAYOUTS


class OnnxContents(NamedTuple):
    base: Graph
    tensors: dict[str, Tensor]
    metadata: Metadata
    joined: Graph | None = None  # the whole of a drop-in file


def opens_as_base(path: Path, has_add_ons: bool) -> bool:
    """Whether a task opens it as a checkpoint. On its own, an export of TAO's or of ours opens as a deployed model."""
    if not is_onnx(path) or has_add_ons:
        return is_onnx(path)
    model = read_onnx(path)
    keys, inputs = properties_of(model), tuple(each.name for each in inputs_of(model))
    return DROP_IN_KEY in keys or not (METADATA_KEY in keys or inputs == LAYOUTS["tao-dino"].inputs)


def read_onnx_base(path: Path, classes: ClassesSource | None) -> OnnxContents:
    """`classes` only tells how many there are, where the file does not."""
    model = read_onnx(path)
    if parts := take_apart(model, path):
        return OnnxContents(parts.base, parts.tensors, parts.metadata, parts.joined)
    facts, metadata = recognise(model, path, classes)
    graph = Graph(facts, model.SerializeToString(), path)
    return OnnxContents(graph, stand_in_tensors(facts.num_classes, digest_of(model)), metadata)
