"""YOLO: a text file for each image, with class numbers, and boxes as fractions of the image."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Category
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import MAX_FRACTION, is_number, only_image, pair_with_images, read_lines
from dino_extend.data.readers.shapes import Corners, around_points
from dino_extend.data.readers.yolo_names import keypoint_counts_near, read_names

_EXPECTED = "A YOLO line is a class number, then centre x, centre y, width and height as fractions of the image."


class _Endings(NamedTuple):
    """What follows the shapes of a source. One line often cannot tell."""

    has_keypoints: bool
    has_track_ids: bool  # six values are a box, a score and a track id, and not a triangle
    has_scored_polygons: bool  # an odd number of values is a polygon and a score, and not a box and keypoints


def read_yolo(
    folder: Path, images: ImageFolder, findings: Findings, class_names: str | Path | Sequence[str] | None = None
) -> Annotations:
    names, has_keypoints = read_names(folder, class_names, findings)
    index_at = {number: index for index, number in enumerate(names)}
    labels, files = Collector(folder, "yolo", _EXPECTED), list(pair_with_images(folder, ".txt", images))
    endings = _endings(_longer_lines([path for path, _, _ in files]), has_keypoints, folder, class_names)
    for path, stem, fits in files:
        labels.has_label_file(fits)
        with labels.catching():
            lines = _label_lines(path)
            labels.add_image(only_image(stem, fits))
            for number, fields in lines:
                with labels.catching():
                    where = f"{path}, line {number}"
                    identifier, corners, note = _read_line(where, fields, endings)
                    if identifier not in index_at:
                        raise DinoExtendError(f"{where}: class {identifier} is not among the {len(index_at)} names")
                    labels.boxes.add(len(labels.images) - 1, index_at[identifier], corners)
                    if note:
                        labels.note(note)
    _add_empty_images(labels, images, findings)
    return replace(labels.finish(findings), categories=[Category(key, name, key) for key, name in names.items()])


def _add_empty_images(labels: Collector, images: ImageFolder, findings: Findings) -> None:
    if empty := labels.without_label_file(images):
        message = f"{images.path}: {counted(len(empty), 'image')} with no label file, which in YOLO means no objects."
        if len(empty) > len(labels.images):
            findings.warn("no_label_file", f"{message} Check that image_dir holds only this split.", empty)
        else:
            findings.note("no_label_file", message, empty)
    for name in empty:
        labels.add_image(name)


def _label_lines(path: Path) -> list[tuple[int, list[str]]]:
    """Without comments, on a line of their own or after a label."""
    lines = ((number, " ".join(fields).partition("#")[0].split()) for number, fields in read_lines(path))
    return [(number, fields) for number, fields in lines if fields]


def is_class_number(text: str) -> bool:
    """NumPy's savetxt writes 3 as 3.000000e+00."""
    return re.fullmatch(r"\d{1,9}(\.\d*(e\+0\d)?)?", text) is not None and float(text).is_integer()


def _longer_lines(paths: Sequence[Path]) -> set[tuple[int, bool]]:
    """Of each line with more than a box and a score: how many values it has, and whether the last is whole."""
    longer: set[tuple[int, bool]] = set()
    for path in paths:
        with suppress(DinoExtendError):  # which is reported as such
            longer |= {(len(row) - 1, is_class_number(row[-1])) for _, row in _label_lines(path) if len(row) > 6}
    return longer


def _endings(longer: set[tuple[int, bool]], has_keypoints: bool, folder: Path, class_names: object) -> _Endings:
    counts = {count for count, _ in longer}
    if len(counts) == 1 and not has_keypoints:  # four of them are the box, and one may be a score
        has_keypoints = bool({min(counts) - 4, min(counts) - 5} & keypoint_counts_near(folder, class_names))
    could_be_keypoints = len(counts) == 1 and min(counts) % 3 == 1  # equally many, of three values each
    are_odd = all(count % 2 for count in counts)
    return _Endings(has_keypoints, longer == {(6, True)}, are_odd and not could_be_keypoints)


def _read_line(where: str, fields: list[str], endings: _Endings) -> tuple[int, Corners, str | None]:
    """The class number, the box, and the kind of note that it needs."""
    line = f"{where}: {' '.join(fields)}"
    fields = fields[:5] if endings.has_keypoints else fields
    values = [float(field) for field in takewhile(is_number, fields[1:])]
    text = fields[1 + len(values) :]  # such as the class's name
    if not is_class_number(fields[0]) or len(values) < 4 or (text and re.fullmatch(r"[\d.,-]+", text[0])):
        raise DinoExtendError(line)
    if max(values[:4]) > MAX_FRACTION:
        raise DinoExtendError(f"{line} looks like pixels, not fractions")
    is_tracked = len(values) == 6 and (endings.has_track_ids or values[5] > MAX_FRACTION)
    has_visibilities = len(values) % 3 == 1 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}
    if len(values) < 6 or is_tracked or has_visibilities:
        x, y, width, height = values[:4]
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return int(float(fields[0])), corners, "extra_fields" if len(fields) > 5 else None
    points = values[:-1] if len(values) % 2 and endings.has_scored_polygons else values
    if len(points) % 2 or max(points) > MAX_FRACTION:
        raise DinoExtendError(f"{line} is neither a box nor a polygon. Keypoints need kpt_shape in data.yaml")
    return int(float(fields[0])), around_points(points), "derived_boxes"
