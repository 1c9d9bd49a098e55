"""Tells which layout an ONNX file has, from its inputs, its metadata and what it gives for a blank image."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.onnx import stated
from dino_extend.core.classes import (
    MAX_CLASSES,
    ClassesSource,
    is_background,
    names_for_classes,
    read_class_names,
)
from dino_extend.core.detections import QuerySet
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.onnx_files import inputs_of, properties_of, shape_of
from dino_extend.core.preprocessing import MAX_SIDE, Preprocessing
from dino_extend.models.opaque.base import MAX_DETECTIONS
from dino_extend.models.opaque.graph import GraphFacts
from dino_extend.models.opaque.layouts import ANY_NAME, LAYOUTS, OnnxLayout, Rows
from dino_extend.models.opaque.session import GraphSession

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

USUAL_SIDE, USUAL_STEP, USUAL_MIN_SCORE = 640, 32, 0.25  # Ultralytics' defaults
_PYRAMIDS = ((8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64), (16, 32))  # the strides of YOLO's heads
_ROUNDING = 1e-3


def recognise(model: "ModelProto", path: Path, classes: ClassesSource | None) -> tuple[GraphFacts, Metadata]:
    images = next((each for each in inputs_of(model) if len(shape_of(each)) == 4), None)
    candidates = {key: outputs for key, layout in LAYOUTS.items() if (outputs := _outputs_for(layout, model))}
    if (
        images is None
        or not candidates
        or not _takes_rgb(images)
        or properties_of(model).get("task", "detect") != "detect"
    ):
        raise _unknown(model, path)
    batch, _, height, width = shape_of(images)
    size, names = (width, height) if width and height else _usual_size(model), stated.stored_names(model)
    outputs = next(iter(candidates.values()))  # the same for all
    if max(size) > MAX_SIDE:
        raise DinoExtendError(f"{path} takes {size[0]} x {size[1]} pixels. Export it with sides of {MAX_SIDE} at most.")
    given = GraphSession(model, outputs, path).run(torch.zeros(batch or 1, 3, *size[::-1]))
    for key in candidates:
        if (rows := _rows(LAYOUTS[key], given)) and _fits(key, rows, model, size, names):
            break
    else:
        raise _unknown(model, path)
    layout, is_free = LAYOUTS[key], not (width and height)
    count = _columns(rows) or len(names or ()) or stated.counted_classes(model) or _count_names(path, classes)
    if not 0 < count <= MAX_CLASSES:
        raise DinoExtendError(f"{path} has {count:,} classes, and the limit is 1 to {MAX_CLASSES:,}.")
    sets = (QuerySet(MAX_DETECTIONS if layout.nms_iou else rows["boxes"].shape[1], tuple(range(count))),)
    step = _whole(stated.literal(model, "stride")) or (1 if key == "tao-dino" else USUAL_STEP)
    licence = properties_of(model).get("license", "")
    facts = GraphFacts(key, outputs, size, is_free, step, batch, sets, _min_score(model), licence)
    metadata = Metadata(tuple(names or [None] * count), preprocessing=_preprocessing(layout, facts))
    if own := stated.own_export(model, path):
        facts, metadata = _as_exported(own, facts, metadata)
    if classes is None and None in metadata.classes and (file := stated.labels_file(path)):
        metadata = _named_by(file, metadata, layout, path)
    return facts, metadata


def _outputs_for(layout: OnnxLayout, model: "ModelProto") -> tuple[str, ...] | None:
    """TAO's files may also give the outputs of the earlier decoder layers, which no client reads."""
    own = tuple(output.name for output in model.graph.output)
    if sorted(each.name for each in inputs_of(model)) != sorted(layout.inputs):
        return None
    if ANY_NAME in layout.outputs:
        return own if len(own) == 1 else None
    fits = set(own) >= set(layout.outputs) if layout is LAYOUTS["tao-dino"] else set(own) == set(layout.outputs)
    return tuple(layout.outputs) if fits else None


def _takes_rgb(images: "ValueInfoProto") -> bool:
    types = require("onnx").TensorProto
    return shape_of(images)[1] in (3, None) and images.type.tensor_type.elem_type in (types.FLOAT, types.FLOAT16)


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value <= MAX_SIDE else None


def _usual_size(model: "ModelProto") -> tuple[int, int]:
    sides = stated.literal(model, "imgsz")
    height, width = sides if isinstance(sides, list | tuple) and len(sides) == 2 else (sides, sides)
    return _whole(width) or USUAL_SIDE, _whole(height) or USUAL_SIDE


def _rows(layout: OnnxLayout, outputs: Sequence[Tensor]) -> Rows | None:
    """With whichever number of classes fills the last output that has a column for each."""
    by_class = (
        output.shape[1 if layout.is_transposed else 2] - 4 * ("boxes" in fields) - ("objectness" in fields)
        for output, fields in zip(outputs, layout.outputs.values(), strict=True)
        if {"scores", "logits"} & set(fields)
    )
    try:
        count = next(by_class, 1)
        rows = layout.rows(outputs, count)
    except (RuntimeError, IndexError):
        return None
    shapes = {(*part.shape[:2], part.ndim) for part in rows.values()}
    return rows if count > 0 and shapes == {(*rows["boxes"].shape[:2], 3)} and rows["boxes"].numel() else None


def _columns(rows: Rows) -> int:
    return next((rows[field].shape[2] for field in rows if field in ("scores", "logits")), 0)


def _fits(key: str, rows: Rows, model: "ModelProto", size: tuple[int, int], names: Sequence[object] | None) -> bool:
    """Several layouts can have one shape, and so do exports of other tasks and of other makers."""
    layout, operators = LAYOUTS[key], {node.op_type for node in model.graph.node}
    scores = [rows[field].float() for field in rows if field in ("objectness", "scores", "score")]
    if any((each < -_ROUNDING).any() or (each > 1 + _ROUNDING).any() for each in scores):
        return False
    if "label" in rows and (rows["label"] != rows["label"].long()).any():
        return False
    if names and _columns(rows) not in (0, len(names)):
        return False
    if ANY_NAME not in layout.outputs:
        return True
    in_pixels = bool(rows["boxes"].max() > 2)
    if layout.unit == "fractions":
        return bool(names) and not in_pixels and "NonMaxSuppression" not in operators
    if "label" in rows:
        return "NonMaxSuppression" in operators or (in_pixels and "TopK" in operators)
    anchors = rows["boxes"].shape[1] / (3 if "objectness" in rows else 1)
    cells = [sum(ceil(size[0] / stride) * ceil(size[1] / stride) for stride in each) for each in _PYRAMIDS]
    return in_pixels and (anchors in cells or (bool(names) and not _lists_detections(rows)))


def _lists_detections(rows: Rows) -> bool:
    """Such a list has the shape of YOLOv5's output for one class, and ends with a class id."""
    return "objectness" in rows and bool((rows["scores"] == 0).all())


def _count_names(path: Path, classes: ClassesSource | None) -> int:
    if classes is not None:
        names = read_class_names(classes)
        return sum(not is_background(name) for name in names) if classes == "coco" else len(names)
    if file := stated.labels_file(path):
        return len(stated.names_in(file))
    raise DinoExtendError(
        f"{path} does not show how many classes it has. Name them all, from class id 0, with --classes, or in a "
        "labels.txt beside it."
    )


def _min_score(model: "ModelProto") -> float:
    if not any(node.op_type == "NonMaxSuppression" for node in model.graph.node):
        return 0.0
    options = stated.literal(model, "args")
    score = options.get("conf") if isinstance(options, dict) else None
    return score if isinstance(score, float) else USUAL_MIN_SCORE


def _preprocessing(layout: OnnxLayout, facts: GraphFacts) -> Preprocessing | None:
    if facts.has_free_size and facts.step == 1:
        return None  # a DINO, whose size only its owner knows
    own = Preprocessing(short_side=min(facts.size), max_side=max(facts.size), antialias=layout.antialias)
    own = own if layout.standardises else replace(own, mean=(0.0,) * 3, std=(1.0,) * 3)
    if layout.letterboxes:
        return replace(own, fit_within=facts.size, rounding="nearest")
    return replace(own, stretch_to=facts.size)


def _as_exported(own: stated.OwnExport, facts: GraphFacts, metadata: Metadata) -> tuple[GraphFacts, Metadata]:
    exported = replace(facts, query_sets=own.query_sets)
    rows = [sum(each.size for each in one.query_sets) for one in (facts, exported)]
    if rows[0] != rows[1] or not len(own.classes) == exported.num_classes == facts.num_classes:
        return facts, metadata  # it was changed after its export
    names = (None if name == f"class_{at - own.added_background}" else name for at, name in enumerate(own.classes))
    return exported, Metadata(tuple(names), preprocessing=own.preprocessing, thresholds=own.thresholds)


def _named_by(file: Path, metadata: Metadata, layout: OnnxLayout, path: Path) -> Metadata:
    names, known = stated.names_in(file), metadata.classes
    if len(names) not in (len(known), len(known) - layout.background_first):
        raise DinoExtendError(
            f"{file} has {len(names)} names, but {path} has {len(known)} classes. Give one for each, from class id 0."
        )
    found = names_for_classes(names, known, 0, background_first=layout.background_first)
    return metadata.renamed([stored or name for stored, name in zip(known, found, strict=True)])


def _unknown(model: "ModelProto", path: Path) -> DinoExtendError:
    def listed(values: Sequence["ValueInfoProto"]) -> str:
        shapes = (f"{each.name} [{', '.join(str(side or '?') for side in shape_of(each))}]" for each in values[:8])
        return ", ".join(shapes) or "nothing"

    properties = properties_of(model)
    if METADATA_KEY in properties:
        return DinoExtendError(
            f"{path} is an end-to-end export, which cannot be a base. Give the model that it was exported from."
        )
    task = f" Its task is {properties['task']}." if properties.get("task", "detect") != "detect" else ""
    known = ", ".join(dict.fromkeys(layout.title for layout in LAYOUTS.values()))
    return DinoExtendError(
        f"{path} takes {listed(inputs_of(model))} and gives {listed(model.graph.output)}, which is not a known "
        f"layout.{task} Give a detector's export of one of these: {known}. Or, in Python, decode its outputs in a "
        "function, and give that as the model: see docs/other-models.md."
    )
