"""Reads annotations from a FiftyOne dataset or view."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dino_extend.core.classes import nearest, short_list
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Boxes, BoxList, ImageRecord
from dino_extend.data.readers.collector import NamedCategories
from dino_extend.data.readers.label_files import MAX_FRACTION, YES
from dino_extend.spec import DataSource
from dino_extend.spec.view_stages import add_stages

_MAX_LISTED = 30
_GET_A_DATABASE = (
    "Install MongoDB (conda-forge has it, as `mongodb`), start it with `mongod --dbpath FOLDER`, "
    "and set FIFTYONE_DATABASE_URI=mongodb://127.0.0.1:27017 before Python starts."
)


_CROWD_FLAGS = ("iscrowd", "IsGroupOf", "attributes.iscrowd.value", "attributes.IsGroupOf.value")
_EXPECTED = "A Detection needs a label, and a bounding_box of left, top, width and height as fractions of the image."


def connect() -> Any:
    """The `fiftyone` module, once its database has answered."""
    try:
        fiftyone = require("fiftyone")
        fiftyone.list_datasets()
    except DinoExtendError:
        raise
    except Exception as error:  # FiftyOne's, its service's or PyMongo's, with no common base
        cause = str(error).partition(". ")[0].strip()
        raise DinoExtendError(f"FiftyOne has no database to work with ({cause}). {_GET_A_DATABASE}") from error
    return fiftyone


def open_dataset(name: str) -> Any:
    fiftyone = connect()
    try:
        return fiftyone.load_dataset(name)
    except fiftyone.DatasetNotFoundError:
        raise DinoExtendError(
            f'FiftyOne has no dataset "{name}". {choices(name, fiftyone.list_datasets())} '
            "A dataset outlives the Python that made it only after `dataset.persistent = True`."
        ) from None


def choices(wanted: str, names: Sequence[str]) -> str:
    """What there is instead of `wanted`, as a sentence or two."""
    hint = f' Did you mean "{close}"?' if (close := nearest(wanted, names)) else ""
    return f"It has {short_list(sorted(names), _MAX_LISTED) or 'none'}.{hint}"


def describe(spec: DataSource) -> str:
    """For messages. Sources that select differently are described differently."""
    parts = [
        spec.saved_view and f'saved view "{spec.saved_view}"',
        spec.stages and f"view {zlib.crc32(spec.stages.encode()):08x}",
        spec.tags and f"tagged {' or '.join(spec.tags)}",
        spec.label_field and f"field {spec.label_field}",
    ]
    details = ", ".join(part for part in parts if part)
    return f'FiftyOne dataset "{spec.fiftyone}"' + (f" ({details})" if details else "")


def select_samples(spec: DataSource) -> Any:
    """The saved view, then the stages, then the tags."""
    assert spec.fiftyone is not None
    dataset = open_dataset(spec.fiftyone)
    view = _saved_view(dataset, spec.saved_view) if spec.saved_view else dataset.view()
    if spec.stages:
        view = add_stages(view, spec.stages)
    if view.media_type not in ("image", None):  # None: it is empty
        raise DinoExtendError(
            f"{describe(spec)} has {view.media_type} samples, not images. Use a view of images, "
            "such as `to_frames()`, `select_group_slices()` or `flatten()` gives."
        )
    return _tagged(view, spec) if spec.tags else view


def fields_of(view: Any, kind: str) -> list[str]:
    """The view's fields that hold this kind of label, such as Detections."""
    return list(view.get_field_schema(embedded_doc_type=getattr(require("fiftyone"), kind), flat=True))


def label_field(view: Any, spec: DataSource) -> str | None:
    """None if the view has no boxes at all."""
    fields = fields_of(view, "Detections")
    if spec.label_field and spec.label_field not in fields:
        wanted = spec.label_field
        raise DinoExtendError(f'{describe(spec)} has no Detections field "{wanted}". {choices(wanted, fields)}')
    if not spec.label_field and len(fields) > 1:
        raise DinoExtendError(
            f"{describe(spec)} has several fields of boxes: {', '.join(fields)}. Set label_field to one of them."
        )
    return spec.label_field or next(iter(fields), None)


def _saved_view(dataset: Any, name: str) -> Any:
    if name not in (names := dataset.list_saved_views()):
        raise DinoExtendError(f'FiftyOne dataset "{dataset.name}" has no saved view "{name}". {choices(name, names)}')
    return dataset.load_saved_view(name)


def _tagged(view: Any, spec: DataSource) -> Any:
    present = view.distinct("tags")
    for tag in spec.tags:
        if tag not in present:
            raise DinoExtendError(f'{describe(spec)} has no sample tag "{tag}". {choices(tag, present)}')
    return view.match_tags(spec.tags)


class _Sample(NamedTuple):
    """The lists are None where the sample lacks the field."""

    id: str
    path: str
    width: int | None
    height: int | None
    positive: list[str | None] | None  # Open Images: the classes verified as present
    negative: list[str | None] | None  # and as absent
    labels: list[str | None] | None
    boxes: list[list[float] | None] | None
    model_labelled: list[object] | None
    scores: list[float | None] | None
    crowd: list[bool]


def read_fiftyone(spec: DataSource, findings: Findings, *, needs_labels: bool) -> Annotations:
    view, origin = select_samples(spec), describe(spec)
    field = label_field(view, spec)
    samples = list(_read_samples(view, field))
    if needs_labels and samples and field is None:
        raise DinoExtendError(f"{origin} has no Detections field, so it has no boxes. Use a dataset or view with one.")
    names = NamedCategories()
    mentioned = {name for one in samples for part in (one.positive, one.negative, one.labels) for name in _names(part)}
    for name in sorted(mentioned):
        names.index(name)
    images = [_image(sample, names) for sample in samples]
    if field and (unlabelled := [one.path for one in samples if one.labels is None and not _is_verified(one)]):
        message = (
            f"{origin}: {counted(len(unlabelled), 'sample')} with no value in {field}, which counts as unlabelled. "
            "If that means no objects, set labelled_classes, or give each an empty fo.Detections()."
        )
        findings.note("unlabelled_samples", message, unlabelled)
    boxes = _boxes(samples, names, origin, findings)
    read = Counter(boxes.images.tolist())
    images = [replace(image, has_bad_label=read[at] < len(samples[at].labels or ())) for at, image in enumerate(images)]
    return Annotations(origin, "fiftyone", names.categories, images, boxes)


def _read_samples(view: Any, field: str | None) -> Iterator[_Sample]:
    """By column, which spares FiftyOne from building an object for every box."""
    paths = ["id", "filepath", "metadata.width", "metadata.height"]
    verified = [_verified_path(view, field, kind) for kind in ("positive_labels", "negative_labels")]
    attributes = ("label", "bounding_box", "model_labelled", "confidence", *_CROWD_FLAGS)
    per_box = [field and f"{field}.detections.{name}" for name in attributes]
    wanted = [*paths, *verified, *per_box]
    present = [path for path in wanted if path]
    columns = dict(zip(present, view.values(present), strict=True))
    for index in range(len(columns["id"])):
        values = [columns[path][index] if path else None for path in wanted]
        flags = (column or () for column in values[-len(_CROWD_FLAGS) :])
        crowd = [any(flag in YES for flag in of_box) for of_box in zip(*flags, strict=True)]
        yield _Sample._make([*values[: -len(_CROWD_FLAGS)], crowd])


def _verified_path(view: Any, field: str | None, kind: str) -> str | None:
    """Given a label_field of `gt`, the zoo names its fields gt_detections, gt_positive_labels and so on."""
    fields = fields_of(view, "Classifications")
    candidates = ((field or "").removesuffix("detections") + kind, kind)
    return next((f"{name}.classifications.label" for name in candidates if name in fields), None)


def _names(labels: list[str | None] | None) -> set[str]:
    return {label.strip() for label in labels or () if label and label.strip()}


def _is_verified(sample: _Sample) -> bool:
    return sample.positive is not None or sample.negative is not None


def _image(sample: _Sample, names: NamedCategories) -> ImageRecord:
    size = (sample.width, sample.height) if sample.width and sample.height else None
    if not _is_verified(sample):
        return ImageRecord(sample.id, sample.path, size, absent=() if sample.labels is None else None)
    positive, negative, boxed = (
        set(map(names.index, _names(part))) for part in (sample.positive, sample.negative, sample.labels)
    )
    # Present with no box, or boxed but not verified, as after map_labels: either way, some objects may have no box.
    partial = set() if sample.positive is None else positive ^ boxed
    return ImageRecord(sample.id, sample.path, size, tuple(sorted(negative - positive - boxed)), tuple(sorted(partial)))


def _boxes(samples: list[_Sample], names: NamedCategories, origin: str, findings: Findings) -> Boxes:
    boxes, problems = BoxList(), []
    for index, sample in enumerate(samples):
        columns = (sample.labels, sample.boxes, sample.crowd, sample.model_labelled, sample.scores)
        for label, box, crowd, mark, score in zip(*(column or () for column in columns), strict=True):
            if not (label and label.strip()):
                problems.append(f"{sample.path}: the box {box} has no label")
            elif not box or len(box) != 4 or None in box:
                problems.append(f"{sample.path}: {label} has {box or 'nothing'}, not four numbers")
            elif max(box) > MAX_FRACTION:
                problems.append(f"{sample.path}: {label} {box} looks like pixels, not fractions")
            else:
                left, top, width, height = box
                corners, by_model = (left, top, left + width, top + height), mark in YES
                boxes.add(index, names.index(label), corners, crowd, model_labelled=by_model, score=score or math.nan)
    if problems:
        findings.error(
            "bad_label", f"{origin}: {counted(len(problems), 'label')} cannot be used. {_EXPECTED}", problems
        )
    return boxes.finish()
