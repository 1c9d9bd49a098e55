"""The layouts of bases whose weights cannot be reached. A stand-in head has one row for each class."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter
from torch import Tensor

from dino_extend.checkpoint.layouts.base import Extras, Layout, Role, Tensors
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.opaque.function import Function
from dino_extend.models.opaque.graph import Graph, GraphFacts
from dino_extend.models.opaque.layouts import LAYOUTS

OPAQUE_KEY = "dino_extend_base"  # in a .pth file: what the tensors stand for
FORMAT_VERSION = 1
FACTS = TypeAdapter(GraphFacts)

FUNCTIONS: dict[str, Function] = {}  # those that this process has been given, by the key that their files hold


def stand_in_tensors(num_classes: int, digest: bytes = hashlib.sha256().digest()) -> dict[str, Tensor]:
    """Each row holds its class id, so that an edit shows. The graph's digest gives the model its fingerprints."""
    return {
        Opaque.head: torch.arange(num_classes, dtype=torch.float32)[:, None],
        "digest": torch.tensor(list(digest), dtype=torch.float32),
    }


class Opaque(Layout):
    framework = ""
    trainable, takes_only_add_ons = True, True
    head = "class_ids"
    class_tensors = MappingProxyType({head: Role.HEAD})

    def base(self, source: Path | None) -> Graph | Function:
        raise NotImplementedError

    def summary(self, tensors: Tensors, extras: Extras) -> dict[str, str]:
        return {}

    def check_rows(self, tensors: Tensors, count: int, source: Path | None) -> None:
        if not torch.equal(tensors[self.head][:count, 0], torch.arange(float(count))):
            raise DinoExtendError(
                f"The classes of {source or 'the base'} cannot be dropped or merged, as it is run and never edited. "
                "To see only some, use `inference --only-class`, or predict(classes=...)."
            )


class DropIn(NamedTuple):
    """The file that a model was read from, which holds its add-ons as part of its graph."""

    graph: Graph
    fingerprint: str  # this and the next are the model's, as it was read
    metadata: Metadata


class Onnx(Opaque):
    name, suffix = "ONNX", ".onnx"

    def __init__(self, graph: Graph, drop_in: DropIn | None = None) -> None:
        self.graph, self.drop_in = graph, drop_in
        vars(self).update(
            title=f"{graph.layout.title}, in ONNX",
            background_first=graph.layout.background_first,
            has_fixed_size=not graph.facts.has_free_size,
        )

    def base(self, source: Path | None) -> Graph:
        return self.graph

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        self.check_rows(tensors, self.graph.facts.num_classes, None)
        graph = torch.frombuffer(bytearray(self.graph.serialised), dtype=torch.uint8)
        facts = FACTS.dump_python(self.graph.facts, mode="json")
        return {OPAQUE_KEY: {"format_version": FORMAT_VERSION, "graph": graph, "facts": facts}}


class PythonFunction(Opaque):
    name = title = "Python function"
    suffix = None

    def __init__(self, key: str, num_classes: int) -> None:
        self.key, self.num_classes = key, num_classes
        self._function = replace(FUNCTIONS[key]) if key in FUNCTIONS else None  # the copy has a salt of its own
        self.cache_salt = self._function.cache_salt if self._function else ""

    def base(self, source: Path | None) -> Function:
        if self._function is None:
            raise DinoExtendError(
                f"{source} was made from a Python function, which no file can hold. In Python, use "
                "load(function, classes=[...], add_ons=[...])."
            )
        return self._function

    def updated_extras(self, extras: Extras, tensors: Tensors, prefix: str, metadata: Metadata) -> Extras:
        self.check_rows(tensors, self.num_classes, None)
        return {OPAQUE_KEY: {"format_version": FORMAT_VERSION, "function": self.key, "classes": self.num_classes}}


def stored_layout(contents: Mapping[str, Any], path: Path) -> Opaque:
    """The reverse of `updated_extras`."""
    try:
        stored = contents[OPAQUE_KEY]
        check_version(stored["format_version"], FORMAT_VERSION, path)
        if contents[Opaque.weights_key][Opaque.head].shape[1:] != (1,):
            raise ValueError
        if "function" in stored:
            return PythonFunction(str(stored["function"]), int(stored["classes"]))
        return Onnx(Graph(checked_facts(stored["facts"]), stored["graph"].numpy().tobytes(), path))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DinoExtendError(f"The {OPAQUE_KEY!r} entry of {path} is damaged: make the file again.") from error


def checked_facts(stored: object) -> GraphFacts:
    """Raises ValueError if they are damaged."""
    facts = FACTS.validate_python(stored)
    if facts.layout not in LAYOUTS or len(facts.outputs) != len(LAYOUTS[facts.layout].outputs) or not facts.num_classes:
        raise ValueError(facts.layout)
    return facts


def check_version(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise DinoExtendError(
            f"{path} has format version {version}, and this dino-extend reads up to version {newest}: "
            "upgrade dino-extend."
        )
