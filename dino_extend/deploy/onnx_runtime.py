"""Reads an ONNX file, ours or TAO's, and runs it on the CPU."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from dino_extend.deploy.interface import INPUT, Precision, Shape, check_interface
from dino_extend.deploy.precision import precision_of
from dino_extend.deploy.session import Session
from dino_extend.errors import DinoExtendError
from dino_extend.extras import require

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto


class OnnxRuntime:
    def __init__(self, model: "ModelProto", path: Path) -> None:
        self.model, self.path = model, path
        weights = {tensor.name for tensor in model.graph.initializer}  # old exporters list them as inputs
        inputs = {value.name: _shape(value) for value in model.graph.input if value.name not in weights}
        self.output_shapes = {value.name: _shape(value) for value in model.graph.output}
        check_interface(path, inputs, list(self.output_shapes))
        self.input_shape = inputs[INPUT]
        self.properties = {entry.key: entry.value for entry in model.metadata_props}
        self.precision: Precision | None = precision_of(model)

    def __call__(self, images: Tensor) -> Mapping[str, Tensor]:
        try:
            return self.session(images)
        except DinoExtendError as error:
            raise DinoExtendError(f"{self.path}: {error}") from error

    @cached_property
    def session(self) -> Session:
        """Made on first use, since building an engine needs none."""
        return Session(self.model)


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


def _shape(value: "ValueInfoProto") -> Shape:
    return tuple(side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim)
