"""A FiftyOne dataset or view as annotations. Boxes stay in fractions until the pictures' sizes are known."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dino_extend.data.annotations import Annotations, Boxes, BoxList, Picture
from dino_extend.data.findings import Findings, counted
from dino_extend.data.readers.coco import YES
from dino_extend.data.readers.label_files import NamedCategories
from dino_extend.data.readers.yolo import LARGEST_FRACTION
from dino_extend.errors import DinoExtendError
from dino_extend.fiftyone_bridge.selection import describe, fields_of, label_field, select_samples
from dino_extend.spec import DataSource

_CROWD_FLAGS = ("iscrowd", "IsGroupOf", "attributes.iscrowd.value", "attributes.IsGroupOf.value")
_EXPECTED = "A Detection needs a label, and a bounding_box of left, top, width and height as fractions of the picture."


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
    pictures = [_picture(sample, names) for sample in samples]
    if field and (unlabelled := [one.path for one in samples if one.labels is None and not _is_verified(one)]):
        message = (
            f"{origin}: {counted(len(unlabelled), 'sample')} with no value in {field}, which counts as unlabelled. "
            "If that means no objects, set labelled_classes, or give each an empty fo.Detections()."
        )
        findings.note("unlabelled_samples", message, unlabelled)
    return Annotations(origin, "fiftyone", names.categories, pictures, _boxes(samples, names, origin, findings))


def _read_samples(view: Any, field: str | None) -> Iterator[_Sample]:
    """By column, which spares FiftyOne from building an object for every box."""
    paths = ["id", "filepath", "metadata.width", "metadata.height"]
    verified = [_verified_path(view, field, kind) for kind in ("positive_labels", "negative_labels")]
    per_box = [field and f"{field}.detections.{name}" for name in ("label", "bounding_box", *_CROWD_FLAGS)]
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


def _picture(sample: _Sample, names: NamedCategories) -> Picture:
    size = (sample.width, sample.height) if sample.width and sample.height else None
    if not _is_verified(sample):
        return Picture(sample.id, sample.path, size, absent=() if sample.labels is None else None)
    positive, negative, boxed = (
        set(map(names.index, _names(part))) for part in (sample.positive, sample.negative, sample.labels)
    )
    # Present with no box, or boxed but not verified, as after map_labels: either way, some objects may have no box.
    partial = set() if sample.positive is None else positive ^ boxed
    return Picture(sample.id, sample.path, size, tuple(sorted(negative - positive - boxed)), tuple(sorted(partial)))


def _boxes(samples: list[_Sample], names: NamedCategories, origin: str, findings: Findings) -> Boxes:
    boxes, problems = BoxList(), []
    for index, sample in enumerate(samples):
        for label, box, crowd in zip(sample.labels or (), sample.boxes or (), sample.crowd, strict=True):
            if not (label and label.strip()):
                problems.append(f"{sample.path}: the box {box} has no label")
            elif not box or len(box) != 4 or None in box:
                problems.append(f"{sample.path}: {label} has {box or 'nothing'}, not four numbers")
            elif max(box) > LARGEST_FRACTION:
                problems.append(f"{sample.path}: {label} {box} looks like pixels, not fractions")
            else:
                left, top, width, height = box
                boxes.add(index, names.index(label), (left, top, left + width, top + height), crowd)
    if problems:
        findings.error(
            "bad_label", f"{origin}: {counted(len(problems), 'label')} cannot be used. {_EXPECTED}", problems
        )
    return boxes.finish()
