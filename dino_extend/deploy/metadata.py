"""What our ONNX files record beside the graph."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from dino_extend.classes import is_background
from dino_extend.errors import DinoExtendError
from dino_extend.preprocessing import Preprocessing

if TYPE_CHECKING:
    from dino_extend.model import Detector

METADATA_KEY = "dino_extend"
FORMAT_VERSION = 1
BACKGROUND = "BG"


@dataclass(frozen=True)
class QuerySet:
    """A run of queries, and the columns of `pred_logits` that it answers for."""

    size: int
    columns: tuple[int, ...]


@dataclass(frozen=True)
class ExportMetadata:
    classes: tuple[str, ...]  # one for each column
    preprocessing: Preprocessing  # `stretch_to` is the input's size; the two sides are those of training
    added_background: bool  # column 0 is ours, so column i is the checkpoint's row i - 1
    query_sets: tuple[QuerySet, ...]  # in order; several in exact mode. None answers for an added background
    fingerprint: str  # of the checkpoint's weights
    fp16: bool = False

    def to_properties(self) -> dict[str, str]:
        """For ONNX's `metadata_props`."""
        stored = {"format_version": FORMAT_VERSION, **_ADAPTER.dump_python(self, mode="json")}
        return {METADATA_KEY: json.dumps(stored, ensure_ascii=False)}


_ADAPTER = TypeAdapter(ExportMetadata)


def describe(detector: "Detector", preprocessing: Preprocessing, fingerprint: str, *, fp16: bool) -> ExportMetadata:
    """The metadata of `detector`'s export. DeepStream discards class 0, so a real class must not be there."""
    shift = 0 if is_background(detector.classes[0]) else 1
    classes = (*[BACKGROUND] * shift, *detector.classes)
    return ExportMetadata(classes, preprocessing, bool(shift), query_sets_of(detector, shift), fingerprint, fp16)


def query_sets_of(detector: "Detector", shift: int = 0) -> tuple[QuerySet, ...]:
    """Row i is in column i + `shift`."""
    architecture = detector.architecture
    in_branches = {row for branch in architecture.branches for row in branch.rows}
    own_rows = [row for row in range(architecture.num_classes) if row not in in_branches]
    heads = [(architecture.num_queries, own_rows), *((each.num_queries, each.rows) for each in architecture.branches)]
    return tuple(QuerySet(size, tuple(row + shift for row in rows)) for size, rows in heads)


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
