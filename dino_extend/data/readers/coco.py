"""COCO files, as FiftyOne, Roboflow, CVAT, Label Studio and LVIS write them."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Boxes, BoxList, Category, Identifier, ImageRecord
from dino_extend.data.readers.label_files import MAX_COCO_BYTES, YES, read_json, stated_size, unknown_format
from dino_extend.data.readers.shapes import Adjustments, Corners, around_rotated, around_segmentation

Entry = dict[str, Any]


def read_coco(path: Path, findings: Findings, contents: Any = None) -> Annotations:
    """`contents` saves parsing the file again."""
    contents = load_json(path) if contents is None else contents
    if not isinstance(contents, dict) or "images" not in contents:
        raise unknown_format(path, 'It has no "images", as COCO has. Convert or export the labels to one of those.')
    categories, category_at = _read_categories(path, _entries(path, contents, "categories"), findings)
    images, image_at = _read_images(path, _entries(path, contents, "images"), category_at, findings)
    boxes = _read_boxes(path, _entries(path, contents, "annotations"), images, image_at, category_at, findings)
    return Annotations(path, "coco", categories, images, boxes)


def load_json(path: Path) -> Any:
    """A file that may cover many images."""
    return read_json(path, MAX_COCO_BYTES)


def _entries(path: Path, contents: Entry, key: str) -> list[Entry]:
    entries = contents.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DinoExtendError(f'{path}: "{key}" must be a list of objects. Export the data as COCO.')
    return entries


def id_key(identifier: object) -> str:
    """1, 1.0 and "1" are one id."""
    return str(identifier).strip().removesuffix(".0")


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _read_categories(path: Path, entries: list[Entry], findings: Findings) -> tuple[list[Category], dict[str, int]]:
    parents = {str(entry.get("supercategory")) for entry in entries}
    categories: list[Category] = []
    index_at: dict[str, int] = {}
    incomplete, clashes = [], []
    for entry in entries:
        identifier, name = entry.get("id"), entry.get("name")
        name = str(name).strip() if isinstance(name, Identifier) else ""
        if not isinstance(identifier, Identifier) or not name:
            incomplete.append(str(entry))
            continue
        index = index_at.setdefault(id_key(identifier), len(categories))
        if index == len(categories):
            is_parent = name in parents and entry.get("supercategory") != name
            categories.append(Category(identifier, name, _number(identifier), is_parent))
        elif categories[index].name != name:
            clashes.append(f'id {identifier}: "{categories[index].name}" and "{name}"')
    if incomplete:
        findings.error("bad_category", f"{path}: each category needs both an id and a name.", incomplete)
    if clashes:
        findings.error("duplicate_id", f"{path}: categories share an id. Give each its own.", clashes)
    return categories, index_at


def _read_images(
    path: Path, entries: list[Entry], category_at: dict[str, int], findings: Findings
) -> tuple[list[ImageRecord], dict[str, int]]:
    images: list[ImageRecord] = []
    index_at: dict[str, int] = {}
    incomplete, clashes = [], []
    for entry in entries:
        identifier, name = entry.get("id"), entry.get("file_name") or entry.get("coco_url")
        if not isinstance(identifier, Identifier) or not isinstance(name, str):
            incomplete.append(str(entry))
            continue
        index = index_at.setdefault(id_key(identifier), len(images))
        if index < len(images):
            clashes.append(f"id {identifier}: {images[index].file_name} and {name}")
            continue
        size = stated_size(entry.get("width"), entry.get("height"))
        absent = _category_indices(entry.get("neg_category_ids"), category_at)
        not_exhaustive = _category_indices(entry.get("not_exhaustive_category_ids"), category_at) or ()
        images.append(ImageRecord(identifier, name, size, absent, not_exhaustive))
    if incomplete:
        message = f"{path}: {counted(len(incomplete), 'image')} without an id or a file_name. Each needs both."
        findings.error("bad_image_entry", message, incomplete)
    if clashes:
        message = f"{path}: images share an id, so their boxes cannot be told apart. Give each its own."
        findings.error("duplicate_id", message, clashes)
    return images, index_at


def _category_indices(identifiers: object, category_at: dict[str, int]) -> tuple[int, ...] | None:
    if not isinstance(identifiers, list):
        return None
    # A file that was cut down to a few categories still names the others here.
    return tuple(sorted({category_at[key] for key in map(id_key, identifiers) if key in category_at}))


def _read_boxes(
    path: Path,
    entries: list[Entry],
    images: list[ImageRecord],
    image_at: dict[str, int],
    category_at: dict[str, int],
    findings: Findings,
) -> Boxes:
    """Marks those of `images` that have an annotation which cannot be used."""
    boxes, problems, adjustments = BoxList(), [], Adjustments()
    for entry in entries:
        image = image_at.get(id_key(entry.get("image_id")))
        category = category_at.get(id_key(entry.get("category_id")))
        corners, adjustment = _box_of(entry)
        if image is not None and (category is None or corners is None):
            images[image] = replace(images[image], has_bad_label=True)
        if image is None:
            problems.append(f"annotation {entry.get('id')}: no image has id {entry.get('image_id')}")
        elif category is None:
            problems.append(f"annotation {entry.get('id')}: no category has id {entry.get('category_id')}")
        elif corners is None:
            where = f"annotation {entry.get('id')} in {images[image].file_name}"
            angle = ", and a fifth could be an angle" * (_corners(entry.get("bbox")) is not None)
            problems.append(f"{where}: bbox {entry.get('bbox')} is not four numbers{angle}")
        else:
            attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
            # CVAT stores the box before it was turned about its centre.
            if attributes and adjustment != "derived_boxes" and (degrees := _number(attributes.get("rotation"))):
                corners, adjustment = around_rotated(corners, degrees), "rotated_boxes"
            if adjustment:
                adjustments.add(adjustment, images[image].file_name)
            crowd, area = _is_crowd(entry, attributes), _number(entry.get("area")) or math.nan
            by_model = (entry.get("model_labelled") or attributes.get("model_labelled")) in YES
            score = (by_model and _number(entry.get("score"))) or math.nan
            boxes.add(image, category, corners, crowd, area, by_model, score)
    if problems:
        message = f"{path}: {counted(len(problems), 'annotation')} cannot be used. Correct or remove them."
        findings.error("bad_label", message, problems)
    adjustments.report(path, findings)
    return boxes.finish()


def _is_crowd(entry: Entry, attributes: Entry) -> bool:
    return entry.get("iscrowd") in YES or (entry.get("IsGroupOf") or attributes.get("IsGroupOf")) in YES


def _box_of(entry: Entry) -> tuple[Corners | None, str | None]:
    """Also the kind of note that it needs."""
    bbox: Any = entry.get("bbox")
    corners = _corners(bbox)
    is_usable = corners and corners[0] != corners[2] and corners[1] != corners[3] and math.isfinite(sum(corners))
    if is_usable and len(bbox) == 4:
        return corners, None
    if is_usable and all(_is_no_angle(extra, entry) for extra in bbox[4:]):
        return corners, "extra_fields"
    if outline := around_segmentation(entry.get("segmentation")):
        return outline, "derived_boxes"
    return None if is_usable else corners, None


def _is_no_angle(extra: object, entry: Entry) -> bool:
    """Text, a score, or a copy of one of the entry's ids. Rotated boxes have an angle here, and another origin."""
    number = _number(extra)
    return number is None or 0 <= number <= 1 or number in (entry.get("category_id"), entry.get("track_id"))


def _corners(bbox: object) -> Corners | None:
    if not isinstance(bbox, list):
        return None
    try:
        left, top, width, height = map(float, bbox[:4])
    except (TypeError, ValueError, OverflowError):
        return None
    return left, top, left + width, top + height
