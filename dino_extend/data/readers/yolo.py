"""YOLO: one text file a picture. Boxes stay in fractions until the pictures' sizes are known."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from dino_extend.classes import check_names, read_class_names
from dino_extend.data.annotations import Annotations, BoxList, Category, Picture
from dino_extend.data.findings import Findings, counted
from dino_extend.data.folder import PictureFolder
from dino_extend.data.readers import label_files
from dino_extend.errors import DinoExtendError

_EXPECTED = "A YOLO line is a class number, then centre x, centre y, width and height as fractions of the picture."
_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
LARGEST_FRACTION = 1.5  # boxes may stick out of the picture a little


def read_yolo(
    folder: Path, pictures: PictureFolder, findings: Findings, class_names: str | Path | Sequence[str] | None = None
) -> Annotations:
    categories, has_keypoints = _read_categories(class_names or _find_names(folder))
    index_at = {category.id: index for index, category in enumerate(categories)}
    labelled: list[Picture] = []
    boxes, problems = BoxList(), label_files.Problems()
    for path, stem, fits in label_files.pair_with_pictures(folder, ".txt", pictures):
        with problems.catching():
            labelled.append(Picture(len(labelled) + 1, label_files.only_picture(stem, fits)))
            for number, fields in label_files.read_lines(path):
                with problems.catching():
                    where = f"{path}, line {number}"
                    identifier, corners = _read_line(where, fields[:5] if has_keypoints else fields)
                    if identifier not in index_at:
                        raise DinoExtendError(f"{where}: class {identifier} is not among the {len(index_at)} names")
                    boxes.add(len(labelled) - 1, index_at[identifier], corners)
    problems.report(folder, _EXPECTED, findings)
    if empty := label_files.without_label_file(labelled, pictures):
        message = (
            f"{pictures.path}: {counted(len(empty), 'picture')} with no label file, which in YOLO means no objects."
        )
        if len(empty) > len(labelled):
            findings.warn("no_label_file", f"{message} Check that image_dir holds only this split.", empty)
        else:
            findings.note("no_label_file", message, empty)
        labelled += [Picture(number, name) for number, name in enumerate(empty, start=len(labelled) + 1)]
    return Annotations(folder, "yolo", categories, labelled, boxes.finish())


def is_class_number(text: str) -> bool:
    """NumPy's savetxt writes 3 as 3.000000e+00."""
    return re.fullmatch(r"\d{1,9}(\.\d*(e\+0\d)?)?", text) is not None and float(text).is_integer()


def _read_line(where: str, fields: list[str]) -> tuple[int, tuple[float, ...]]:
    unreadable = DinoExtendError(f"{where}: {' '.join(fields)}")
    try:
        values = [float(field) for field in fields[1:]]
    except ValueError as error:
        raise unreadable from error
    is_box, is_polygon = len(values) in (4, 5), len(values) >= 6 and len(values) % 2 == 0  # a fifth is a score
    if not is_class_number(fields[0]) or not (is_box or is_polygon):
        raise unreadable
    if max(values[:4] if is_box else values) > LARGEST_FRACTION:
        raise DinoExtendError(f"{unreadable} looks like pixels, not fractions")
    if is_polygon:
        return int(float(fields[0])), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values[:4]
    return int(float(fields[0])), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _find_names(folder: Path) -> Path:
    for parent in (folder, *folder.parents[:2]):  # labels/, labels/train/ or train/labels/
        for name in _NAME_FILES:
            if (parent / name).is_file():
                return parent / name
    raise DinoExtendError(
        f"The YOLO labels in {folder} have numbers for classes, and no {' or '.join(_NAME_FILES)} is near them. "
        "Set class_names on the source, to a file or a list."
    )


def _read_categories(source: str | Path | Sequence[str]) -> tuple[list[Category], bool]:
    """Also whether keypoints follow each box. From the numbers alone, they would pass for a polygon."""
    if isinstance(source, str | Path) and Path(source).suffix.lower() in (".yaml", ".yml"):
        names, has_keypoints = _read_yaml(Path(source))
    else:
        names, has_keypoints = dict(enumerate(read_class_names(source))), False
    return [Category(number, name.strip(), number) for number, name in names.items()], has_keypoints


def _read_yaml(path: Path) -> tuple[dict[int, str], bool]:
    try:
        # BaseLoader keeps every value as text, so that a class called "no" or "010" keeps its name.
        contents = yaml.load(label_files.read_bytes(path), Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DinoExtendError(f"{path} is not valid YAML in UTF-8: {error}") from error
    names = contents.get("names") if isinstance(contents, dict) else None
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise DinoExtendError(f"{path} needs `names`: a list of class names, or a map from numbers to names.")
    check_names(list(names.values()), str(path))
    return {int(key): name for key, name in names.items()}, "kpt_shape" in contents
