"""The samples and the label field that a data source names."""

import zlib
from typing import Any

from dino_extend.errors import DinoExtendError
from dino_extend.extras import require
from dino_extend.fiftyone_bridge.database import choices, open_dataset
from dino_extend.fiftyone_bridge.stages import add_stages
from dino_extend.spec import DataSource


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
            f"{describe(spec)} has {view.media_type} samples, not pictures. Use a view of pictures, "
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
