"""What a drop-in file records of how it was made, so that it can be taken apart and extended again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import safetensors.torch
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import from_json
from safetensors import SafetensorError
from torch import Tensor

from dino_extend.checkpoint.layouts.opaque import Opaque, check_version, checked_facts
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import properties_of
from dino_extend.models.opaque.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

DROP_IN_KEY = "dino_extend_drop_in"  # in the file's `metadata_props`
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    digest: bytes  # of the joined graph
    facts: dict[str, Any]  # of the joined graph
    base_facts: dict[str, Any]
    base_lengths: dict[str, int]  # of the graph's lists, in which the base's entries come first
    base_outputs: list[bytes]  # as the base declared them
    base_properties: dict[str, str]
    renamed: dict[str, str]  # the base's outputs, whose names the joined ones took
    metadata: dict[str, Any]  # this and the next are the checkpoint's
    tensors: bytes  # in safetensors' format
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return _ADAPTER.dump_json(self).decode()


_ADAPTER = TypeAdapter(Record)


class Parts(NamedTuple):
    base: Graph
    tensors: dict[str, Tensor]
    metadata: Metadata
    joined: Graph


def digest_of(model: "ModelProto") -> bytes:
    """Of the graph alone, since the rest has the date and the names."""
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).digest()


def rename_tensors(model: "ModelProto", new_names: Mapping[str, str]) -> None:
    for node in model.graph.node:
        for names in (node.input, node.output):
            if not new_names.keys().isdisjoint(names):
                names[:] = [new_names.get(name, name) for name in names]
    for value in model.graph.value_info:
        value.name = new_names.get(value.name, value.name)


def take_apart(model: "ModelProto", path: Path) -> Parts | None:
    """None if it is not a drop-in file as we wrote it. `model` becomes the base."""
    if (text := properties_of(model).get(DROP_IN_KEY)) is None:
        return None
    onnx = require("onnx")
    try:
        check_version(from_json(text)["format_version"], FORMAT_VERSION, path)
        record = _ADAPTER.validate_json(text)
        if record.digest != digest_of(model):
            notice(f"{path} was changed after its classes were added, so its add-ons count as part of its base.")
            return None
        joined = Graph(checked_facts(record.facts), model.SerializeToString(), path)
        for name, length in record.base_lengths.items():
            del getattr(model.graph, name)[length:]
        rename_tensors(model, {new: old for old, new in record.renamed.items()})
        for output, declared in zip(model.graph.output, record.base_outputs, strict=True):
            output.ParseFromString(declared)
        onnx.helper.set_model_props(model, record.base_properties)
        base = Graph(checked_facts(record.base_facts), model.SerializeToString(), path)
        tensors, metadata = safetensors.torch.load(record.tensors), Metadata.from_stored(record.metadata, path)
        if not tensors[Opaque.head].shape == (len(metadata.classes), 1) == (joined.facts.num_classes, 1):
            raise ValueError
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SafetensorError,
        require("google.protobuf.message").DecodeError,
    ) as error:
        raise DinoExtendError(
            f"{path} has a damaged {DROP_IN_KEY!r} entry in its metadata: make it again with `dino-extend combine`."
        ) from error
    return Parts(base, tensors, metadata, joined)
