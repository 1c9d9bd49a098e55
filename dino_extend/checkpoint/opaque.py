"""Turns the checkpoint of an ONNX file or a function into a base. It has the functions of the other families."""

from dataclasses import replace
from typing import cast

from dino_extend.checkpoint.layouts.opaque import Onnx, Opaque, PythonFunction
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import display_names, short_list
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.opaque.base import OpaqueBase
from dino_extend.models.opaque.function import Function, FunctionBase
from dino_extend.models.opaque.graph import Graph, GraphBase
from dino_extend.spec import ModelSpec

_USED_KEYS = {"classes", "add_classes", "class_parents", "class_replaces", "class_prompts", "num_select"}


def read_architecture(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Graph | Function:
    return cast(Opaque, checkpoint.layout).base(checkpoint.path)


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    keys = [f"model.{key}" for key in ModelSpec.model_fields if key in model_spec.model_fields_set - _USED_KEYS]
    return [f"These keys have no effect, as {checkpoint.path} is run as it is: {', '.join(keys)}."] if keys else []


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> OpaqueBase:
    layout, names = cast(Onnx | PythonFunction, checkpoint.layout), display_names(checkpoint.metadata.classes)
    count = layout.graph.facts.num_classes if isinstance(layout, Onnx) else layout.num_classes
    layout.check_rows(checkpoint.tensors, count, checkpoint.path)
    if len(names) > count:
        raise DinoExtendError(
            f"{checkpoint.path} has no add-on for {short_list(names[count:])} yet. Train one with `dino-extend add`."
        )
    base = layout.base(checkpoint.path)
    return (GraphBase(base, names) if isinstance(base, Graph) else FunctionBase(base, names)).eval()


def joined_detector(checkpoint: Checkpoint) -> GraphBase | None:
    """The drop-in file that it was read from, unless it has changed since.

    So commands measure the very file that is deployed, and need none of its add-ons' encoders.
    """
    file, metadata = checkpoint.layout.drop_in if isinstance(checkpoint.layout, Onnx) else None, checkpoint.metadata
    if file is None or file.fingerprint != checkpoint.fingerprint:
        return None
    if (file.metadata.add_ons, file.metadata.renamed(metadata.classes).replaces) != (
        metadata.add_ons,
        metadata.replaces,
    ):
        return None
    return GraphBase(file.graph, display_names(metadata.classes)).eval()


def frozen_checkpoint_of(base: OpaqueBase, like: Checkpoint, metadata: Metadata) -> Checkpoint:
    return replace(like, path=None, metadata=metadata, extras={})
