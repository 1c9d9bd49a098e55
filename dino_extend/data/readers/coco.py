"""COCO files, as FiftyOne, Roboflow, CVAT, Label Studio and LVIS write them."""

import json
import math
from pathlib import Path
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Boxes, BoxList, Category, Identifier, ImageRecord
from dino_extend.data.readers.label_files import MAX_COCO_BYTES, read_bytes

Entry = dict[str, Any]
YES = (1, "1", "true", "True", "TRUE")


def read_coco(path: Path, findings: Findings) -> Annotations:
    contents = _load(path)
    categories, category_at = _read_categories(path, _entries(path, contents, "categories"), findings)
    images, image_at = _read_images(path, _entries(path, contents, "images"), category_at, findings)
    boxes = _read_boxes(path, _entries(path, contents, "annotations"), images, image_at, category_at, findings)
    return Annotations(path, "coco", categories, images, boxes)


def _load(path: Path) -> Entry:
    try:
        contents = json.loads(read_bytes(path, MAX_COCO_BYTES))
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise DinoExtendError(f"{path} is not valid JSON: {error}. Correct it, or export it again.") from error
    if not isinstance(contents, dict) or "images" not in contents:
        raise DinoExtendError(f'{path} is not a COCO annotation file: it has no "images". Export the data as COCO.')
    return contents


def _entries(path: Path, contents: Entry, key: str) -> list[Entry]:
    entries = contents.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DinoExtendError(f'{path}: "{key}" must be a list of objects. Export the data as COCO.')
    return entries


def _key(identifier: object) -> str:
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
    for entry in entries:
        identifier, name = entry.get("id"), entry.get("name")
        name = str(name).strip() if isinstance(name, Identifier) else ""
        if not isinstance(identifier, Identifier) or not name:
            findings.error("bad_category", f"{path}: the category {entry} needs both an id and a name.")
            continue
        index = index_at.setdefault(_key(identifier), len(categories))
        if index == len(categories):
            is_parent = name in parents and entry.get("supercategory") != name
            categories.append(Category(identifier, name, _number(identifier), is_parent))
        elif categories[index].name != name:
            both = f'"{categories[index].name}" and "{name}"'
            findings.error("duplicate_id", f"{path}: the categories {both} share id {identifier}. Give each its own.")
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
        index = index_at.setdefault(_key(identifier), len(images))
        if index < len(images):
            clashes.append(f"id {identifier}: {images[index].file_name} and {name}")
            continue
        width, height = _number(entry.get("width")), _number(entry.get("height"))
        size = (round(width), round(height)) if width and height else None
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
    return tuple(sorted({category_at[key] for key in map(_key, identifiers) if key in category_at}))


def _read_boxes(
    path: Path,
    entries: list[Entry],
    images: list[ImageRecord],
    image_at: dict[str, int],
    category_at: dict[str, int],
    findings: Findings,
) -> Boxes:
    boxes, problems, rotated = BoxList(), [], 0
    for entry in entries:
        image = image_at.get(_key(entry.get("image_id")))
        category = category_at.get(_key(entry.get("category_id")))
        corners = _corners(entry.get("bbox"))
        if image is None:
            problems.append(f"annotation {entry.get('id')}: no image has id {entry.get('image_id')}")
        elif category is None:
            problems.append(f"annotation {entry.get('id')}: no category has id {entry.get('category_id')}")
        elif corners is None:
            where = f"annotation {entry.get('id')} in {images[image].file_name}"
            problems.append(f"{where}: bbox {entry.get('bbox')} is not four numbers")
        else:
            attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
            if attributes and (degrees := _number(attributes.get("rotation"))):
                corners, rotated = _enclose_rotated(corners, degrees), rotated + 1
            crowd, area = _is_crowd(entry, attributes), _number(entry.get("area")) or math.nan
            by_model = (entry.get("model_labelled") or attributes.get("model_labelled")) in YES
            score = (by_model and _number(entry.get("score"))) or math.nan
            boxes.add(image, category, corners, crowd, area, by_model, score)
    if problems:
        message = f"{path}: {counted(len(problems), 'annotation')} cannot be used. Correct or remove them."
        findings.error("bad_label", message, problems)
    if rotated:
        findings.note("rotated_boxes", f"{path}: took the upright box around {counted(rotated, 'rotated box')}.")
    return boxes.finish()


def _is_crowd(entry: Entry, attributes: Entry) -> bool:
    return entry.get("iscrowd") in YES or (entry.get("IsGroupOf") or attributes.get("IsGroupOf")) in YES


def _corners(bbox: object) -> tuple[float, ...] | None:
    if not isinstance(bbox, list):
        return None
    try:
        left, top, width, height = map(float, bbox)
    except (TypeError, ValueError, OverflowError):
        return None
    return left, top, left + width, top + height


def _enclose_rotated(corners: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    """CVAT stores the box before it was turned about its centre."""
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = right - left, bottom - top
    x, y = (left + right) / 2, (top + bottom) / 2
    half_width, half_height = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height
