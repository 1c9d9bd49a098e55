"""Label Studio's own exports, JSON and JSON-MIN: a list of tasks. The boxes are read as fractions of the image."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder, is_upload
from dino_extend.data.media import IMAGE_SUFFIXES
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import stated_size
from dino_extend.data.readers.shapes import Corners, around_ellipse, around_points, around_rotated

Entry = dict[str, Any]

_EXPECTED = "Each Label Studio region needs one label, and a rectangle, a polygon or an ellipse."
_WITHOUT_BOX = ("rle", "imageDataURL", "sequence")  # a brush, a bitmask and a video's track
_SHAPE_KEYS = ("x", "points", "vertices", *_WITHOUT_BOX)


def is_label_studio(contents: Any) -> bool:
    tasks = contents if isinstance(contents, list) else [contents]
    return any(
        "annotation_id" in task or (isinstance(task.get("data"), dict) and {"annotations", "completions"} & set(task))
        for task in tasks
        if isinstance(task, dict)
    )


def read_label_studio(path: Path, contents: Any, images: ImageFolder, findings: Findings) -> Annotations:
    tasks = contents if isinstance(contents, list) else [contents]
    if not all(isinstance(task, dict) for task in tasks):
        raise DinoExtendError(f"{path} is not a list of Label Studio's tasks. Export the project as JSON.")
    labels = Collector(path, "label_studio", _EXPECTED)
    for task in _from_minimal(tasks) if tasks and "data" not in tasks[0] else tasks:
        with labels.catching(path, task):
            _read_task(f"{path}, task {task.get('id')}", task, images, labels)
    return labels.finish(findings)


def _from_minimal(rows: list[Entry]) -> list[Entry]:
    """JSON-MIN has a row for each annotation, with the task's data and each tag's values side by side."""
    tasks: dict[str, Entry] = {}
    for number, row in enumerate(rows):
        results = [
            {"value": value, **value}
            for values in row.values()
            if isinstance(values, list)
            for value in values
            if isinstance(value, dict)
        ]
        task = tasks.setdefault(str(row.get("id", number)), {"id": row.get("id"), "data": row, "annotations": []})
        if results or row.get("annotation_id"):
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _read_task(where: str, task: Entry, images: ImageFolder, labels: Collector) -> None:
    name = _image_name(where, task["data"], images)
    annotations = task.get("annotations") or task.get("completions") or ()
    finished = [one for one in annotations if not one.get("was_cancelled") and not one.get("skipped")]
    if not finished:
        labels.adjustments.add("unlabelled_samples", name)
        return
    chosen = max(reversed(finished), key=lambda one: (bool(one.get("ground_truth")), str(one.get("updated_at") or "")))
    drawn = [result for result in chosen["result"] if result.get("original_width")]
    if len({result["to_name"] for result in drawn if "to_name" in result}) > 1:
        raise DinoExtendError(f"{where}: its regions are on several images. Make a task of each image")
    sizes = (stated_size(result.get("original_width"), result.get("original_height")) for result in drawn)
    size, regions = next(filter(None, sizes), None), _regions(chosen["result"])
    labels.add_image(name, size)
    if len(finished) > 1:
        labels.note("several_annotations")
    for region in regions:
        with labels.catching(where, region):
            _read_region(f"{where} ({name})", region, size, labels)


def _regions(results: list[Entry]) -> list[Entry]:
    """A shape and its label may be two results with one id. Imported results often share an id, or have none."""
    shapes: dict[tuple[str, str], Entry] = defaultdict(dict)
    others: dict[str, Entry] = defaultdict(dict)
    for result in results:
        identifier, value = str(result.get("id") or ""), result.get("value") or {}
        if any(key in value for key in _SHAPE_KEYS):
            shapes[identifier, str([value.get(key) for key in (*_SHAPE_KEYS, "y", "width", "height")])] |= value
        elif identifier:
            others[identifier] |= value
    return [others[identifier] | shape for (identifier, _), shape in shapes.items()]


def _image_name(where: str, data: Entry, images: ImageFolder) -> str:
    """The project's own config chooses the key."""
    texts = [value for value in data.values() if isinstance(value, str)]
    names = {text for text in texts if any(Path(part).suffix.lower() in IMAGE_SUFFIXES for part in text.split("?"))}
    if isinstance(data.get("image"), str):
        names = {data["image"]}
    names = names or {text for text in texts if images.find(text)}
    if len(names) != 1:
        raise DinoExtendError(f'{where}: its data names {len(names)} images. Put the labelled one under "image"')
    name = names.pop()
    fits = images.find(name) if is_upload(name) else []
    return os.path.relpath(fits[0], images.path) if len(fits) == 1 else name


def _names(region: Entry) -> list[Any]:
    return [name for key, names in region.items() if key.endswith("labels") for name in names or ()]


def _read_region(where: str, region: Entry, size: tuple[int, int] | None, labels: Collector) -> None:
    if any(key in region for key in _WITHOUT_BOX):
        raise DinoExtendError(f"{where}: a brush mask or a video's track has no box")
    if not {"height", "points", "radiusX"} & region.keys():
        labels.note("other_shapes")
        return
    if region.get("rotation") and not size:
        raise DinoExtendError(f"{where}: a rotated region needs original_width and original_height")
    width, height = size or (1, 1)
    (left, top, right, bottom), note = _in_pixels(region, width / 100, height / 100)
    for name in dict.fromkeys(_names(region)) or [None]:
        labels.add_box(name, (left / width, top / height, right / width, bottom / height), note)


def _in_pixels(region: Entry, across: float, down: float) -> tuple[Corners, str | None]:
    """Lengths are percentages of the image's sides, while angles hold in pixels. Also the kind of note it needs."""
    if "points" in region:
        left, top, right, bottom = around_points(region["points"])
        return (left * across, top * down, right * across, bottom * down), "derived_boxes"
    x, y, degrees = float(region["x"]) * across, float(region["y"]) * down, float(region.get("rotation") or 0)
    if "radiusX" in region:
        radii = float(region["radiusX"]) * across, float(region["radiusY"]) * down
        return around_ellipse(x, y, *radii, degrees), "derived_boxes"
    corners = x, y, x + float(region["width"]) * across, y + float(region["height"]) * down
    return (around_rotated(corners, degrees, (x, y)), "rotated_boxes") if degrees else (corners, None)
