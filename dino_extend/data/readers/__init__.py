"""One reader for each annotation format, and the choice among them. None of them imports PyTorch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.findings import Findings, Level
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder, files_below
from dino_extend.data.patterns import is_pattern, matches
from dino_extend.data.readers import kitti
from dino_extend.data.readers.coco import load_json, read_coco
from dino_extend.data.readers.csv_boxes import CSV_SUFFIXES, is_box_table, read_csv
from dino_extend.data.readers.cvat import is_cvat, read_cvat
from dino_extend.data.readers.label_files import (
    FORMATS,
    MAX_FRACTION,
    is_number,
    likely_label_files,
    names_in,
    pair_with_images,
    read_lines,
    read_xml,
    tag_of,
    unknown_format,
)
from dino_extend.data.readers.label_studio import is_label_studio, read_label_studio
from dino_extend.data.readers.labelme import is_labelme, read_labelme
from dino_extend.data.readers.shards import join_shards, json_files
from dino_extend.data.readers.voc import read_voc
from dino_extend.data.readers.yolo import is_class_number, read_yolo
from dino_extend.data.readers.yolo_names import name_files_near

__all__ = [
    "format_of_file",
    "format_of_json",
    "format_of_lines",
    "read_annotation_file",
    "read_coco",
    "read_label_folder",
]

_FOLDER_OR_CONVERT = "If it is one image's labels in one of those, set label_dir to its folder. Otherwise, convert it."


def read_annotation_file(path: Path, images: ImageFolder, findings: Findings, format: str | None = None) -> Annotations:
    """Read a file that covers many images, or all those that a pattern matches."""
    if format == "csv" or path.suffix.lower() in CSV_SUFFIXES:
        if path.is_dir():
            return read_label_folder(path, images, findings, "csv")
        return read_csv(path, (is_pattern(path) and matches(path)) or [path], images, findings)
    if format == "cvat" or path.suffix.lower() == ".xml":
        return read_cvat(path, [path], images, findings)
    paths, found = json_files(path), Findings()
    shards: list[Annotations] = []
    if not paths:
        raise DinoExtendError(f"json_file {path} matches no JSON file. Correct the path in the spec.")
    for file in paths:
        contents = _load_json_of_any_name(file)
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


def _load_json_of_any_name(path: Path) -> Any:
    try:
        return load_json(path)
    except DinoExtendError as error:
        if path.suffix.lower() == ".json" or not isinstance(error.__cause__, ValueError):
            raise
        raise unknown_format(path, _FOLDER_OR_CONVERT) from error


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
    """Read a folder that has a label file per image, or CVAT or CSV files. Without `format`, the files show which."""
    if folder.is_file():
        return read_annotation_file(folder, images, findings, format)
    if not folder.is_dir():
        raise DinoExtendError(f"label_dir {folder} is not a folder. Correct the path in the spec.")
    match format or _infer_format(folder, images, bool(class_names)):
        case "voc":
            return read_voc(folder, images, findings)
        case "kitti":
            return kitti.read_kitti(folder, images, findings)
        case "csv":
            tables = [folder / name for name in names_in(folder, CSV_SUFFIXES)]
            return read_csv(folder, [*filter(is_box_table, tables)] or tables, images, findings)
        case "cvat":
            return read_cvat(folder, [folder / name for name in names_in(folder, ".xml")], images, findings)
        case "labelme":
            return read_labelme(folder, [folder / name for name in names_in(folder, ".json")], images, findings)
    return read_yolo(folder, images, findings, class_names)


def format_of_file(path: Path) -> str | None:
    """The format of an XML, JSON or CSV file; None if it has no annotations, and "damaged" if it cannot be parsed."""
    try:
        if path.suffix.lower() in CSV_SUFFIXES:
            return "csv" if is_box_table(path) else None
        if path.suffix.lower() == ".json":
            return format_of_json(load_json(path))
        root = read_xml(path)
    except OutOfMemoryError:
        raise
    except DinoExtendError:
        return "damaged"
    return "cvat" if is_cvat(root) else "voc" if tag_of(root) == "annotation" else None


def format_of_lines(path: Path) -> str | None:
    """Of a text file on its own: "yolo", "kitti" or None."""
    with suppress(DinoExtendError):
        return next(filter(None, (_format_of_line(fields, has_names=False) for _, fields in read_lines(path))), None)
    return None


def format_of_json(contents: Any) -> str | None:
    if isinstance(contents, dict) and "images" in contents:
        return "coco"
    return "labelme" if is_labelme(contents) else "label_studio" if is_label_studio(contents) else None


def _infer_format(folder: Path, images: ImageFolder, has_names: bool) -> str:
    """Text files go before JSON ones, since people convert labelme's files and leave them beside the result."""
    xml_names, json_names, table_names = (names_in(folder, suffix) for suffix in (".xml", ".json", CSV_SUFFIXES))
    if found := _first_format(folder, xml_names, ("voc", "cvat")):
        return found
    has_names = has_names or bool(name_files_near(folder))
    has_empty_files, has_text = False, False
    unreadable: DinoExtendError | None = None
    for path, _, fits in pair_with_images(folder, ".txt", images):  # a README's long lines would pass for KITTI's
        try:
            lines = [fields for _, fields in read_lines(path)]
        except DinoExtendError as error:
            unreadable, has_text = error, True
            continue
        if found := next(filter(None, (_format_of_line(fields, has_names) for fields in lines)), None):
            return found
        has_empty_files |= bool(fits)
        has_text |= bool(fits) and not all(fields[0].startswith("#") for fields in lines)
    if found := _first_format(folder, json_names, ("labelme",)):
        return found
    if _first_format(folder, table_names, ("csv",)):
        return "csv"
    if has_empty_files and not has_text:  # negatives only
        return "yolo" if has_names else "kitti"
    for format, names in (("voc", xml_names), ("labelme", json_names)):  # their readers say what is wrong
        if _first_format(folder, [name for name in names if images.with_stem(name.rpartition(".")[0])], ("damaged",)):
            return format
    if _first_format(folder, table_names, ("damaged",)):
        return "csv"
    raise unreadable or _no_labels(folder, images)


def _no_labels(folder: Path, images: ImageFolder) -> DinoExtendError:
    if not (names := likely_label_files(folder, files_below(folder), images)):
        return DinoExtendError(f"{folder} holds no label files. Check label_dir. The formats are {FORMATS}.")
    for path in (folder / name for name in names if name.lower().endswith(".json")):
        if format_of_file(path) in ("coco", "label_studio"):
            return DinoExtendError(f"{path} covers many images, so it goes in json_file and not in label_dir.")
    return unknown_format(folder / names[0])


def _first_format(folder: Path, names: Sequence[str], wanted: Sequence[str]) -> str | None:
    return next((found for name in names if (found := format_of_file(folder / name)) in wanted), None)


def _format_of_line(fields: list[str], has_names: bool) -> str | None:
    is_long = len(fields) > kitti.FIELDS
    if not is_class_number(fields[0]):
        return "kitti" if kitti.name_length(fields) or (is_long and not fields[0].startswith("#")) else None
    # KITTI with numbers for names has zeros here, where a YOLO polygon has its first point.
    is_kitti = is_long and not ("".join(fields[1:4]).strip("0.") and is_number(fields[1]))
    # With no class names either, pixels are another format's, such as DOTA's.
    in_pixels = (
        all(is_number(field) for field in fields[1:5]) and max(map(float, fields[1:5]), default=0) > MAX_FRACTION
    )
    return "kitti" if is_kitti else "yolo" if len(fields) >= 5 and (has_names or not in_pixels) else None
