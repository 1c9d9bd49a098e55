"""Reading ONNX files."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dino_extend.core.errors import DinoExtendError, require

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

_MAY_HOLD_TENSORS = ("Graph", "Node", "Attribute", "Function", "SparseTensor", "TrainingInfo", "Tensor")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_onnx(path: Path) -> "ModelProto":
    onnx = require("onnx")
    damaged = f"{path} is not an ONNX file, or is cut short. Copy it again, or export it again."
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise DinoExtendError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error
    except require("google.protobuf.message").DecodeError as error:
        raise DinoExtendError(damaged) from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise DinoExtendError(f"{path} keeps its weights in another file, which must be beside it. {error}") from error
    if not model.graph.node:  # to protobuf, an empty file is a valid one
        raise DinoExtendError(damaged)
    return model


def refuse_external_data(model: "ModelProto", source: object) -> None:
    """`read_onnx` takes in what lies beside the file. A runtime would look for the rest wherever the graph says."""
    if tensor := next((each for each in _tensors(model) if each.data_location == each.EXTERNAL), None):
        raise DinoExtendError(f"{source} keeps {tensor.name!r} in another file. Export it again, as a single file.")


def _tensors(message: Any) -> Iterator[Any]:
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name.removesuffix("Proto") in _MAY_HOLD_TENSORS:
            for part in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _tensors(part)


def inputs_of(model: "ModelProto") -> list["ValueInfoProto"]:
    weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list them as inputs
    return [value for value in model.graph.input if value.name not in weights]


def shape_of(value: "ValueInfoProto") -> tuple[int | None, ...]:
    """None where the size is free."""
    return tuple(side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim)


def properties_of(model: "ModelProto") -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def opset_of(model: "ModelProto") -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
