"""Pascal VOC: one XML file a picture."""

from pathlib import Path
from xml.etree import ElementTree

from dino_extend.data.annotations import Annotations, BoxList, Picture
from dino_extend.data.findings import Findings
from dino_extend.data.folder import PictureFolder
from dino_extend.data.readers import label_files
from dino_extend.errors import DinoExtendError

_EXPECTED = "Each Pascal VOC <object> needs a <name> and a <bndbox> with xmin, ymin, xmax and ymax in pixels."


def read_voc(folder: Path, pictures: PictureFolder, findings: Findings) -> Annotations:
    labelled: list[Picture] = []
    names, boxes, problems = label_files.NamedCategories(), BoxList(), label_files.Problems()
    for path, stem, fits in label_files.pair_with_pictures(folder, ".xml", pictures):
        with problems.catching():
            root = _parse(path)
            # <filename> goes stale when files are renamed, so it only settles what the stem cannot.
            stated = _text(root, "filename")
            file_name = stated if stated and len(fits) != 1 else label_files.only_picture(stem, fits)
            labelled.append(Picture(len(labelled) + 1, file_name, _size(root)))
            for element in root.iterfind("{*}object"):
                with problems.catching():
                    name, corners = _read_object(path, element)
                    difficult = _text(element, "difficult").lower() in ("1", "true")
                    boxes.add(len(labelled) - 1, names.index(name), corners, crowd=difficult)
    problems.report(folder, _EXPECTED, findings)
    label_files.note_unused_pictures(folder, labelled, pictures, findings)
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
