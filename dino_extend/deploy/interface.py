"""The input and outputs that every deployed DINO has, and what a runtime must tell about one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from dino_extend.classes import short_list
from dino_extend.errors import DinoExtendError

INPUT = "inputs"
OUTPUTS = ("pred_logits", "pred_boxes")

Size = tuple[int, int]  # width, height
Shape = tuple[int | None, ...]  # None where the size is free
Precision = Literal["FP32", "FP16", "INT8"]


class Runtime(Protocol):
    """ONNX Runtime or TensorRT, with one model loaded."""

    input_shape: Shape
    output_shapes: dict[str, Shape]
    properties: dict[str, str]  # ONNX's `metadata_props`
    precision: Precision | None  # None for an engine that we did not build

    def __call__(self, images: Tensor) -> Mapping[str, Tensor]:
        """The outputs, on the CPU, for a batch of any length."""


def size_text(size: Size) -> str:
    return f"{size[0]} x {size[1]}"


def check_interface(path: Path, inputs: Mapping[str, Shape], outputs: Sequence[str]) -> None:
    """Further outputs do no harm: TAO's files may have those of the earlier decoder layers."""
    if list(inputs) != [INPUT] or not set(OUTPUTS) <= set(outputs):
        raise DinoExtendError(
            f"{path} takes {short_list(list(inputs)) or 'nothing'} and gives {short_list(outputs) or 'nothing'}, but a "
            f"DINO takes {INPUT} and gives {' and '.join(OUTPUTS)}. Use a file from `dino-extend export`, or TAO's."
        )
    shape = inputs[INPUT]
    if len(shape) != 4 or shape[1] not in (3, None):
        raise DinoExtendError(
            f"{path} takes an input of shape {[side or '?' for side in shape]}, but a DINO takes "
            "[batch, 3, height, width]. Use a file from `dino-extend export`, or TAO's."
        )
