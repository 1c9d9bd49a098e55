"""KITTI: one text file a picture, one object a line."""

from pathlib import Path

from dino_extend.data.annotations import Annotations, BoxList, Picture
from dino_extend.data.findings import Findings
from dino_extend.data.folder import PictureFolder
from dino_extend.data.readers import label_files
from dino_extend.errors import DinoExtendError

FIELDS = 14  # after the name: truncation, occlusion, angle, the box, and seven for 3D; a score may follow
_EXPECTED = "A KITTI line is a name and 14 numbers, of which the 4th to 7th are left, top, right and bottom in pixels."


def read_kitti(folder: Path, pictures: PictureFolder, findings: Findings) -> Annotations:
    labelled: list[Picture] = []
    names, boxes, problems = label_files.NamedCategories(), BoxList(), label_files.Problems()
    ignored = []
    for path, stem, fits in label_files.pair_with_pictures(folder, ".txt", pictures):
        with problems.catching():
            labelled.append(Picture(len(labelled) + 1, label_files.only_picture(stem, fits)))
            for number, fields in label_files.read_lines(path):
                with problems.catching():
                    name, corners = _read_line(path, number, fields)
                    if name.lower() == "dontcare":
                        ignored.append((len(labelled) - 1, corners))
                    else:
                        boxes.add(len(labelled) - 1, names.index(name), corners)
    for picture, corners in ignored:  # such a region may hold objects of any class
        for category in range(len(names.categories)):
            boxes.add(picture, category, corners, crowd=True)
    problems.report(folder, _EXPECTED, findings)
    label_files.note_unused_pictures(folder, labelled, pictures, findings)
    return Annotations(folder, "kitti", names.categories, labelled, boxes.finish())


def _read_line(path: Path, number: int, fields: list[str]) -> tuple[str, tuple[float, ...]]:
    """Names may hold spaces, so the fields are counted from the end."""
    start = len(fields) - FIELDS - _has_score(fields)
    if start < 1 or not all(map(_is_number, fields[start:])):
        raise DinoExtendError(f"{path}, line {number}: {' '.join(fields)}")
    return " ".join(fields[:start]), tuple(map(float, fields[start + 3 : start + 7]))


def _has_score(fields: list[str]) -> bool:
    if len(fields) < FIELDS + 2:
        return False
    # These are the truncation (0 to 1) and the whole-number occlusion, or else the "747" of a name and the truncation.
    first, second = fields[-FIELDS - 1], fields[-FIELDS]
    ends_the_name = first.isdecimal() and (int(first) > 1 or "." in second)
    return _is_number(first) and not ends_the_name


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
