"""One reader for each annotation format, and the choice among them. None of them imports PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.findings import Findings, Level
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers import kitti
from dino_extend.data.readers.coco import load_json, read_coco
from dino_extend.data.readers.cvat import is_cvat, read_cvat
from dino_extend.data.readers.label_files import (
    is_number,
    names_in,
    pair_with_images,
    read_lines,
    read_xml,
    tag_of,
)
from dino_extend.data.readers.label_studio import is_label_studio, read_label_studio
from dino_extend.data.readers.labelme import is_labelme, read_labelme
from dino_extend.data.readers.shards import join_shards, json_files
from dino_extend.data.readers.voc import read_voc
from dino_extend.data.readers.yolo import is_class_number, read_yolo
from dino_extend.data.readers.yolo_names import name_files_near

__all__ = ["format_of_file", "format_of_json", "read_annotation_file", "read_coco", "read_label_folder"]


def read_annotation_file(path: Path, images: ImageFolder, findings: Findings, format: str | None = None) -> Annotations:
    """Read a file that covers many images, or all those that a pattern matches."""
    if format == "cvat" or path.suffix.lower() == ".xml":
        return read_cvat(path, [path], images, findings)
    paths, found = json_files(path), Findings()
    shards: list[Annotations] = []
    if not paths:
        raise DinoExtendError(f"json_file {path} matches no JSON file. Correct the path in the spec.")
    for file in paths:
        contents = load_json(file)
        kind = format or format_of_json(contents)
        if kind == "labelme":
            return read_labelme(path, paths, images, findings)
        if shards and kind not in (None, shards[0].format):
            raise DinoExtendError(f"{paths[0]} and {file} are in different formats. Make a source of each.")
        if kind == "label_studio":
            shards.append(read_label_studio(file, contents, images, found))
        else:
            shards.append(read_coco(file, found, contents))
    _report_shards(found, findings)
    return shards[0] if paths == [path] else join_shards(path, shards)


def _report_shards(found: Findings, findings: Findings) -> None:
    """One finding of each kind, however many shards have it."""
    for level in get_args(Level):
        for kind in dict.fromkeys(finding.kind for finding in found.at(level)):
            first, *others = (finding for finding in found.at(level) if finding.kind == kind)
            more = [case for other in others for case in (other.message, *other.cases)]
            findings.add(level, kind, first.message, [*first.cases, *more])


def read_label_folder(
    folder: Path,
    images: ImageFolder,
    findings: Findings,
    format: str | None = None,
    class_names: str | Path | Sequence[str] | None = None,
) -> Annotations:
    """Read a folder that has one label file per image, or CVAT's. Without `format`, it is inferred from the files."""
    if folder.is_file() and folder.suffix.lower() in (".xml", ".json"):
        return read_annotation_file(folder, images, findings, format)
    if not folder.is_dir():
        raise DinoExtendError(f"label_dir {folder} is not a folder. Correct the path in the spec.")
    match format or _infer_format(folder, images, bool(class_names)):
        case "voc":
            return read_voc(folder, images, findings)
        case "kitti":
            return kitti.read_kitti(folder, images, findings)
        case "cvat":
            return read_cvat(folder, [folder / name for name in names_in(folder, ".xml")], images, findings)
        case "labelme":
            return read_labelme(folder, [folder / name for name in names_in(folder, ".json")], images, findings)
    return read_yolo(folder, images, findings, class_names)


def format_of_file(path: Path) -> str | None:
    """The format of an XML or JSON file; None if it is no annotation file, and "damaged" if it cannot be parsed."""
    try:
        if path.suffix.lower() == ".json":
            return format_of_json(load_json(path))
        root = read_xml(path)
    except OutOfMemoryError:
        raise
    except DinoExtendError:
        return "damaged"
    return "cvat" if is_cvat(root) else "voc" if tag_of(root) == "annotation" else None


def format_of_json(contents: Any) -> str | None:
    if isinstance(contents, dict) and "images" in contents:
        return "coco"
    return "labelme" if is_labelme(contents) else "label_studio" if is_label_studio(contents) else None


def _infer_format(folder: Path, images: ImageFolder, has_names: bool) -> str:
    """Text files go before JSON ones, since people convert labelme's files and leave them beside the result."""
    xml_names, json_names = names_in(folder, ".xml"), names_in(folder, ".json")
    if found := _first_format(folder, xml_names, ("voc", "cvat")):
        return found
    has_empty_files, has_text = False, False
    unreadable: DinoExtendError | None = None
    for path, _, fits in pair_with_images(folder, ".txt", images):  # a README's long lines would pass for KITTI's
        try:
            lines = [fields for _, fields in read_lines(path)]
        except DinoExtendError as error:
            unreadable, has_text = error, True
            continue
        if found := next(filter(None, map(_format_of_line, lines)), None):
            return found
        has_empty_files |= bool(fits)
        has_text |= bool(fits) and not all(fields[0].startswith("#") for fields in lines)
    if found := _first_format(folder, json_names, ("labelme",)):
        return found
    if has_empty_files and not has_text:  # negatives only
        return "yolo" if has_names or name_files_near(folder) else "kitti"
    for format, names in (("voc", xml_names), ("labelme", json_names)):  # their readers say what is wrong
        if any(images.with_stem(name.rpartition(".")[0]) for name in names):
            return format
    raise unreadable or DinoExtendError(
        f"{folder} holds no Pascal VOC, YOLO, KITTI, labelme or CVAT labels that can be recognised. "
        "Check label_dir, or set `format` on the source. A COCO or Label Studio file goes in json_file."
    )


def _first_format(folder: Path, names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((found for name in names if (found := format_of_file(folder / name)) in wanted), None)


def _format_of_line(fields: list[str]) -> str | None:
    is_long = len(fields) > kitti.FIELDS
    if not is_class_number(fields[0]):
        return "kitti" if kitti.name_length(fields) or (is_long and not fields[0].startswith("#")) else None
    # KITTI with numbers for names has zeros here, where a YOLO polygon has its first point.
    is_kitti = is_long and not ("".join(fields[1:4]).strip("0.") and is_number(fields[1]))
    return "kitti" if is_kitti else "yolo" if len(fields) >= 5 else None
