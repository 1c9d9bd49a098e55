"""Opens an ONNX file as a checkpoint: someone else's export, or a drop-in file of ours."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dino_extend.checkpoint.layouts.opaque import Onnx, stand_in_tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.onnx.drop_in import digest_of, take_apart
from dino_extend.checkpoint.onnx.recognition import recognise
from dino_extend.core.classes import ClassesSource
from dino_extend.core.onnx_files import read_onnx
from dino_extend.models.opaque.graph import Graph


class OnnxContents(NamedTuple):
    base: Graph
    tensors: dict[str, Tensor]
    metadata: Metadata
    joined: Graph | None = None  # the whole of a drop-in file


def read_onnx_base(path: Path, classes: ClassesSource | None) -> OnnxContents:
    """`classes` only tells how many there are, where the file does not."""
    model = read_onnx(path)
    if parts := take_apart(model, path):
        return OnnxContents(parts.base, parts.tensors, parts.metadata, parts.joined)
    facts, metadata = recognise(model, path, classes)
    graph = Graph(facts, model.SerializeToString(), path)
    return OnnxContents(graph, stand_in_tensors(facts.num_classes, digest_of(model)), metadata)
