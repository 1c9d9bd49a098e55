"""KITTI, Pascal VOC and YOLO: the formats with one label file per image."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import yaml

from dino_extend.core.classes import check_names, read_class_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, BoxList, Category, ImageRecord
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers import label_files

KITTI_FIELDS = 14  # after the name: truncation, occlusion, angle, the box, and seven for 3D; a score may follow
_KITTI_EXPECTED = (
    "A KITTI line is a name and 14 numbers, of which the 4th to 7th are left, top, right and bottom in pixels."
)

_VOC_EXPECTED = "Each Pascal VOC <object> needs a <name> and a <bndbox> with xmin, ymin, xmax and ymax in pixels."

_YOLO_EXPECTED = "A YOLO line is a class number, then centre x, centre y, width and height as fractions of the image."
_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
MAX_FRACTION = 1.5  # boxes may stick out of the image a little


def read_kitti(folder: Path, images: ImageFolder, findings: Findings) -> Annotations:
    labelled: list[ImageRecord] = []
    names, boxes, problems = label_files.NamedCategories(), BoxList(), label_files.Problems()
    ignored = []
    for path, stem, fits in label_files.pair_with_images(folder, ".txt", images):
        with problems.catching():
            labelled.append(ImageRecord(len(labelled) + 1, label_files.only_image(stem, fits)))
            for number, fields in label_files.read_lines(path):
                with problems.catching():
                    name, corners = _read_kitti_line(path, number, fields)
                    if name.lower() == "dontcare":
                        ignored.append((len(labelled) - 1, corners))
                    else:
                        boxes.add(len(labelled) - 1, names.index(name), corners)
    for image, corners in ignored:  # such a region may hold objects of any class
        for category in range(len(names.categories)):
            boxes.add(image, category, corners, crowd=True)
    problems.report(folder, _KITTI_EXPECTED, findings)
    label_files.note_unused_images(folder, labelled, images, findings)
    return Annotations(folder, "kitti", names.categories, labelled, boxes.finish())


def _read_kitti_line(path: Path, number: int, fields: list[str]) -> tuple[str, tuple[float, ...]]:
    """Names may hold spaces, so the fields are counted from the end."""
    start = len(fields) - KITTI_FIELDS - _has_score(fields)
    if start < 1 or not all(map(_is_number, fields[start:])):
        raise DinoExtendError(f"{path}, line {number}: {' '.join(fields)}")
    return " ".join(fields[:start]), tuple(map(float, fields[start + 3 : start + 7]))


def _has_score(fields: list[str]) -> bool:
    if len(fields) < KITTI_FIELDS + 2:
        return False
    # These are the truncation (0 to 1) and the whole-number occlusion, or else the "747" of a name and the truncation.
    first, second = fields[-KITTI_FIELDS - 1], fields[-KITTI_FIELDS]
    ends_the_name = first.isdecimal() and (int(first) > 1 or "." in second)
    return _is_number(first) and not ends_the_name


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def read_voc(folder: Path, images: ImageFolder, findings: Findings) -> Annotations:
    labelled: list[ImageRecord] = []
    names, boxes, problems = label_files.NamedCategories(), BoxList(), label_files.Problems()
    for path, stem, fits in label_files.pair_with_images(folder, ".xml", images):
        with problems.catching():
            root = _parse(path)
            # <filename> goes stale when files are renamed, so it only settles what the stem cannot.
            stated = _text(root, "filename")
            file_name = stated if stated and len(fits) != 1 else label_files.only_image(stem, fits)
            labelled.append(ImageRecord(len(labelled) + 1, file_name, _size(root)))
            for element in root.iterfind("{*}object"):
                with problems.catching():
                    name, corners = _read_object(path, element)
                    difficult = _text(element, "difficult").lower() in ("1", "true")
                    boxes.add(len(labelled) - 1, names.index(name), corners, crowd=difficult)
    problems.report(folder, _VOC_EXPECTED, findings)
    label_files.note_unused_images(folder, labelled, images, findings)
    return Annotations(folder, "voc", names.categories, labelled, boxes.finish())


def _parse(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(label_files.read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DinoExtendError(f"{path} is not valid XML in the encoding it declares, else UTF-8: {error}") from error
    if root.tag.rpartition("}")[2] != "annotation":
        raise DinoExtendError(f"{path} starts with <{root.tag}>, where Pascal VOC has <annotation>")
    return root


def _text(element: ElementTree.Element, *tags: str) -> str:
    return element.findtext("/".join("{*}" + tag for tag in tags), "").strip()


def _size(root: ElementTree.Element) -> tuple[int, int] | None:
    try:
        width, height = (round(float(_text(root, "size", side))) for side in ("width", "height"))
    except (ValueError, OverflowError):
        return None
    return (width, height) if width and height else None


def _read_object(path: Path, element: ElementTree.Element) -> tuple[str, tuple[float, ...]]:
    name = _text(element, "name")
    sides = [_text(element, "bndbox", side) for side in ("xmin", "ymin", "xmax", "ymax")]
    if not name:
        raise DinoExtendError(f"{path}: an object has no name")
    try:
        return name, tuple(map(float, sides))
    except ValueError as error:
        raise DinoExtendError(f'{path}: the box of "{name}" is {sides}, not four numbers') from error


def read_yolo(
    folder: Path, images: ImageFolder, findings: Findings, class_names: str | Path | Sequence[str] | None = None
) -> Annotations:
    categories, has_keypoints = _read_categories(class_names or _find_names(folder))
    index_at = {category.id: index for index, category in enumerate(categories)}
    labelled: list[ImageRecord] = []
    boxes, problems = BoxList(), label_files.Problems()
    for path, stem, fits in label_files.pair_with_images(folder, ".txt", images):
        with problems.catching():
            labelled.append(ImageRecord(len(labelled) + 1, label_files.only_image(stem, fits)))
            for number, fields in label_files.read_lines(path):
                with problems.catching():
                    where = f"{path}, line {number}"
                    identifier, corners = _read_yolo_line(where, fields[:5] if has_keypoints else fields)
                    if identifier not in index_at:
                        raise DinoExtendError(f"{where}: class {identifier} is not among the {len(index_at)} names")
                    boxes.add(len(labelled) - 1, index_at[identifier], corners)
    problems.report(folder, _YOLO_EXPECTED, findings)
    if empty := label_files.without_label_file(labelled, images):
        message = f"{images.path}: {counted(len(empty), 'image')} with no label file, which in YOLO means no objects."
        if len(empty) > len(labelled):
            findings.warn("no_label_file", f"{message} Check that image_dir holds only this split.", empty)
        else:
            findings.note("no_label_file", message, empty)
        labelled += [ImageRecord(number, name) for number, name in enumerate(empty, start=len(labelled) + 1)]
    return Annotations(folder, "yolo", categories, labelled, boxes.finish())


def is_class_number(text: str) -> bool:
    """NumPy's savetxt writes 3 as 3.000000e+00."""
    return re.fullmatch(r"\d{1,9}(\.\d*(e\+0\d)?)?", text) is not None and float(text).is_integer()


def _read_yolo_line(where: str, fields: list[str]) -> tuple[int, tuple[float, ...]]:
    unreadable = DinoExtendError(f"{where}: {' '.join(fields)}")
    try:
        values = [float(field) for field in fields[1:]]
    except ValueError as error:
        raise unreadable from error
    is_box, is_polygon = len(values) in (4, 5), len(values) >= 6 and len(values) % 2 == 0  # a fifth is a score
    if not is_class_number(fields[0]) or not (is_box or is_polygon):
        raise unreadable
    if max(values[:4] if is_box else values) > MAX_FRACTION:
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
