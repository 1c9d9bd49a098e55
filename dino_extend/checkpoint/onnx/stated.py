"""What an ONNX file says of itself: Ultralytics' metadata, our own export's, and the names beside it."""

import ast
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from dino_extend.checkpoint.metadata import METADATA_KEY
from dino_extend.core.classes import LABELS_FILE, MAX_NAMES_FILE_BYTES, read_names_file
from dino_extend.core.detections import QuerySet
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import properties_of
from dino_extend.core.preprocessing import Preprocessing

if TYPE_CHECKING:
    from onnx import ModelProto

NAMES_KEY = "names"


@dataclass(frozen=True)
class OwnExport:
    """The part of `dino-extend export`'s entry that a base needs."""

    classes: tuple[str, ...]
    preprocessing: Preprocessing
    added_background: bool
    query_sets: tuple[QuerySet, ...]
    thresholds: dict[str, float] = field(default_factory=dict)


def literal(model: "ModelProto", key: str) -> Any:
    """Ultralytics stores each value as Python's `str` of it. None if there is none."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(properties_of(model).get(key, "")[:MAX_NAMES_FILE_BYTES].strip())
    return None


def own_export(model: "ModelProto", path: Path) -> OwnExport | None:
    try:
        text = properties_of(model).get(METADATA_KEY)
        return None if text is None else TypeAdapter(OwnExport).validate_json(text)
    except ValidationError as error:
        raise DinoExtendError(
            f"{path} has a damaged {METADATA_KEY!r} entry in its metadata: export it again."
        ) from error


def stored_names(model: "ModelProto") -> list[str | None] | None:
    """By class id. A name that only counts the classes is none."""
    stored = literal(model, NAMES_KEY)
    if not stored or not isinstance(stored, dict | list):
        return None
    by_id = {
        str(key): str(name).strip() for key, name in (stored.items() if isinstance(stored, dict) else enumerate(stored))
    }
    return [None if (name := by_id.get(str(at))) in (None, "", f"class_{at}") else name for at in range(len(by_id))]


def labels_file(path: Path) -> Path | None:
    return next(filter(Path.is_file, [path.with_suffix(f".{LABELS_FILE}"), path.with_name(LABELS_FILE)]), None)


def names_in(file: Path) -> list[str]:
    """TAO calls every gap in its class ids `unknown`."""
    return [f"unused_{at}" if name == "unknown" else name for at, name in enumerate(read_names_file(file))]


def counted_classes(model: "ModelProto") -> int | None:
    """A graph that ranks all pairs of a query and a class then divides each index by the number of classes."""
    nodes = model.graph.node
    indices = set(next((node.output[1:] for node in reversed(nodes) if node.op_type == "TopK"), ()))
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Cast", "Identity") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type == "Cast" and node.input[0] in indices:
            indices.update(node.output)
        elif node.op_type in ("Div", "Mod") and node.input[0] in indices and node.input[1] in constants:
            divisor = require("onnx.numpy_helper").to_array(constants[node.input[1]])
            return int(divisor.item()) if divisor.size == 1 else None
    return None
