"""KITTI: a text file for each image, as TAO and `inference` write them."""

import re
from pathlib import Path

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import is_number, only_image, pair_with_images, read_lines

FIELDS = 14  # after the name: truncation, occlusion, angle, the box, and seven for 3D; a score may follow
_EXPECTED = "A KITTI line is a name and 14 numbers, of which the 4th to 7th are left, top, right and bottom in pixels."
_USUAL_START = re.compile(r"-?[01]\.\d+ -?\d")  # the truncation, from 0 to 1, and the whole-number occlusion


def read_kitti(folder: Path, images: ImageFolder, findings: Findings) -> Annotations:
    labels = Collector(folder, "kitti", _EXPECTED)
    for path, stem, fits in pair_with_images(folder, ".txt", images):
        labels.has_label_file(fits)
        with labels.catching():
            lines = read_lines(path)
            labels.add_image(only_image(stem, fits))
            for number, fields in lines:
                with labels.catching():
                    _read_line(f"{path}, line {number}", fields, labels)
    labels.note_unused(images, findings)
    return labels.finish(findings)


def _read_line(where: str, fields: list[str], labels: Collector) -> None:
    start = name_length(fields)
    if not start:
        if fields[0].startswith("#"):
            return
        raise DinoExtendError(f"{where}: {' '.join(fields)}")
    name, corners = " ".join(fields[:start]), tuple(map(float, fields[start + 3 : start + 7]))
    labels.add_box(name, corners, "extra_fields" if len(fields) > start + FIELDS + 1 else None)


def name_length(fields: list[str]) -> int:
    """How many fields the name takes, as it may hold spaces and numbers. 0 if the line is no label.

    "#2 pencil" is a name, while "# Car" is a label that someone commented out.
    """
    numeric = list(map(is_number, fields))
    starts = [start for start in range(1, len(fields) - FIELDS + 1) if all(numeric[start : start + FIELDS])]
    if not starts:
        return 0
    usual = [start for start in starts if _USUAL_START.fullmatch(" ".join(fields[start : start + 2]))]
    possible = [start for start in starts if not _ends_a_name(*fields[start : start + 2])]
    length = (usual or possible or starts[-1:])[0]
    return 0 if length > 1 and not fields[0].strip("#") else length


def _ends_a_name(first: str, second: str) -> bool:
    """Whether these are the "747" of a name and the truncation, and not the truncation and the occlusion."""
    return first.isdecimal() and (float(first) > 1 or "." in second)
