"""An exported model's inputs and outputs, and its metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import TypeAdapter
from torch import Tensor

from dino_extend.core.classes import is_background, short_list
from dino_extend.core.detections import QuerySet
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing

if TYPE_CHECKING:
    from dino_extend.models import Detector

INPUT = "inputs"
OUTPUTS = ("pred_logits", "pred_boxes")

Size = tuple[int, int]  # width, height
Shape = tuple[int | None, ...]  # None where the size is free
Precision = Literal["FP32", "FP16", "INT8"]

METADATA_KEY = "dino_extend"
FORMAT_VERSION = 2  # of the end-to-end form. The other is written as version 1, which older releases open
BACKGROUND = "BG"

TAO_SIZE = (960, 544)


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


@dataclass(frozen=True)
class ExportMetadata:
    classes: tuple[str, ...]  # one for each column
    preprocessing: Preprocessing  # `stretch_to` is the input's size, if fixed; the two sides are those of training
    added_background: bool  # column 0 is ours, so column i is the checkpoint's class i - 1
    query_sets: tuple[QuerySet, ...]  # in order; several in exact mode. No set predicts an added background
    fingerprint: str  # of the checkpoint's weights
    fp16: bool = False
    thresholds: dict[str, float] = field(default_factory=dict)  # by class name, as the checkpoint stores them
    end_to_end: bool = False  # the graph takes an image and gives detections; the rest describes the network inside

    def to_properties(self) -> dict[str, str]:
        """For ONNX's `metadata_props`."""
        version, later = (FORMAT_VERSION, None) if self.end_to_end else (1, {"end_to_end"})
        stored = {"format_version": version, **_ADAPTER.dump_python(self, mode="json", exclude=later)}
        return {METADATA_KEY: json.dumps(stored, ensure_ascii=False)}


_ADAPTER = TypeAdapter(ExportMetadata)


def describe(
    detector: "Detector", preprocessing: Preprocessing, fingerprint: str, *, fp16: bool, end_to_end: bool = False
) -> ExportMetadata:
    """The metadata of `detector`'s export. DeepStream discards class 0, so a real class must not be there."""
    shift = 0 if end_to_end or is_background(detector.classes[0]) else 1
    classes = (*[BACKGROUND] * shift, *detector.classes)
    sets = query_sets_of(detector, shift)
    return ExportMetadata(classes, preprocessing, bool(shift), sets, fingerprint, fp16, end_to_end=end_to_end)


def query_sets_of(detector: "Detector", shift: int = 0) -> tuple[QuerySet, ...]:
    """Class i is in column i + `shift`."""
    return tuple(each.renumbered(range(shift, shift + len(detector.classes))) for each in detector.query_sets)


def read_metadata(properties: Mapping[str, str], source: object = "The ONNX file") -> ExportMetadata | None:
    """None for a file that we did not write. `source` is the file, for messages."""
    if METADATA_KEY not in properties:
        return None
    try:
        stored = json.loads(properties[METADATA_KEY])
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise DinoExtendError(
                f"{source} has format version {version}, and this dino-extend reads up to version {FORMAT_VERSION}: "
                "upgrade dino-extend."
            )
        metadata = _ADAPTER.validate_python(stored)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _damaged(source) from error
    if any(column not in range(len(metadata.classes)) for each in metadata.query_sets for column in each.columns):
        raise _damaged(source)
    return metadata


def _damaged(source: object) -> DinoExtendError:
    return DinoExtendError(f"{source} has a damaged {METADATA_KEY!r} entry in its metadata: export it again.")
