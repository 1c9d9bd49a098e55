"""CSV with a row for each box: TensorFlow's, which has a header, and Keras RetinaNet's. Roboflow writes both."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.input_files import read_text
from dino_extend.data.media import IMAGE_SUFFIXES
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import (
    CSV_COLUMNS,
    MAX_COCO_BYTES,
    YES,
    is_number,
    only_image,
    stated_size,
    unknown_format,
)

CSV_SUFFIXES = (".csv", ".tsv")

_EXPECTED = f"A CSV row needs {CSV_COLUMNS}, in pixels. For an image with no objects, give only its filename."
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_REQUIRED = ("filename", "class", *_CORNERS)
_HEADINGS = {  # without case, spaces or punctuation. Of several in one header, the first here counts
    "filename": ("filename", "imagename", "imagepath", "filepath", "image", "file", "path", "frame", "imageid"),
    "class": ("classname", "labelname", "class", "label", "category", "name", "classid"),
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "crowd": ("iscrowd", "isgroupof", "difficult"),
    "subset": ("split", "subset"),
}
_RETINANET = ["filename", *_CORNERS, "class"]
_ROWS_SEARCHED = 20  # for the header, below a title or the like
_AMBIGUOUS = re.compile(r"-?[1-9]\d?([.,])\d{3}")  # 1,234 is either of two numbers
_THOUSANDS_MARK = re.compile(r"(?<=\d)(,(?=\d{3}\.)|\.(?=\d{3},)|\s(?=\d{3}\b))")  # 1,234.5, 1.234,5 and 1 234


class _Row(NamedTuple):
    where: str
    cells: dict[str, str]  # by the keys of _HEADINGS
    delimiter: str


def is_box_table(path: Path) -> bool:
    return _layout(read_text(path, MAX_COCO_BYTES)) is not None


def read_csv(origin: Path, paths: Sequence[Path], images: ImageFolder, findings: Findings) -> Annotations:
    labels = Collector(origin, "csv", _EXPECTED)
    by_image = defaultdict(list)
    for path in paths:
        for row in _rows(path, labels):
            name = row.cells["filename"]
            if origin in path.parent.parents:  # each subfolder's file names the images beside it
                name = f"{path.parent.relative_to(origin).as_posix()}/{name}"
            by_image[name].append(row)
    decimal_marks = _decimal_marks(row for rows in by_image.values() for row in rows)
    for name, rows in by_image.items():
        with labels.catching():
            name = name if images.find(name) else only_image(name, images.with_stem(name))
            labels.add_image(name, _image_size(rows, decimal_marks), rows[0].cells.get("subset") or None)
            for row in rows:
                with labels.catching():
                    _read_box(row, labels, decimal_marks)
    listed = {fit for image in labels.images for fit in images.find(image.file_name)}
    if unused := [name for name in images.names if str(images.path / name) not in listed]:
        message = f"{images.path}: left out {counted(len(unused), 'image')} with no row in {origin}."
        findings.note("no_label_file", message, unused)
    return labels.finish(findings)


def _rows(path: Path, labels: Collector) -> Iterator[_Row]:
    text = read_text(path, MAX_COCO_BYTES)
    if (layout := _layout(text)) is None:
        raise unknown_format(path, "Give it a header with those columns.")
    delimiter, first_line = layout
    heading, columns = _RETINANET, _columns(_RETINANET)
    try:
        for line, cells in _lines(text, delimiter):
            if line < first_line and not _is_image_name(cells[0]):
                continue
            if not any(map(is_number, cells)) and (found := _columns(cells)):  # joined files have several headers
                heading, columns = cells, found
                continue
            where = f"{path}, line {line}"
            row = _Row(where, {key: cells[index] for key, index in columns.items() if index < len(cells)}, delimiter)
            with labels.catching():
                if any(cells[len(heading) :]) or not row.cells.get("filename"):
                    raise DinoExtendError(f"{where}: {delimiter.join(cells)} does not fit {delimiter.join(heading)}")
                yield row
    except csv.Error as error:
        raise DinoExtendError(f"{path} is not valid CSV: {error}. Check that each quote is closed.") from error


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
            yield reader.line_num, cells


def _layout(text: str) -> tuple[str, int] | None:
    """The delimiter, and the line of the header or else of the first row. None if this is no table of boxes."""
    starts = {delimiter: _first_lines(text, delimiter) for delimiter in ",;\t|"}
    for fits in (_columns, _is_retinanet):
        for delimiter, lines in starts.items():
            if line := next((line for line, cells in lines if fits(cells)), None):
                return delimiter, line
    return None


def _first_lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    return list(islice(_lines(text[: csv.field_size_limit()].replace("\0", ""), delimiter), _ROWS_SEARCHED))


def _columns(cells: Sequence[str]) -> dict[str, int]:
    """By the keys of _HEADINGS, the index of each column. Empty if this row is no header."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {key: [names.index(one) for one in headings if one in names] for key, headings in _HEADINGS.items()}
    return {key: at[0] for key, at in found.items() if at} if all(found[key] for key in _REQUIRED) else {}


def _is_retinanet(cells: Sequence[str]) -> bool:
    """A number in the last column could be a corner, with the class first."""
    if len(cells) < len(_RETINANET) or any(cells[len(_RETINANET) :]):
        return False
    name, *corners, label = cells[: len(_RETINANET)]
    is_box = all(is_number(text.replace(",", ".")) for text in corners) and bool(label) and not is_number(label)
    return _is_image_name(name) and (is_box or not any(cells[1:]))


def _is_image_name(text: str) -> bool:
    return Path(text).suffix.lower() in IMAGE_SUFFIXES


def _decimal_marks(rows: Iterable[_Row]) -> set[str]:
    """Those that some number shows to be one. Where spreadsheets write semicolons, a point may mark thousands."""
    marks: set[str] = set()
    for row in rows:
        marks.update("." if row.delimiter != ";" else "")
        for text in (row.cells.get(key, "") for key in _CORNERS):
            if not _AMBIGUOUS.fullmatch(text):
                marks.update(re.findall("[.,]", _THOUSANDS_MARK.sub("", text)))
    return marks


def _number(row: _Row, key: str, decimal_marks: set[str]) -> float:
    text = row.cells.get(key, "")
    if (ambiguous := _AMBIGUOUS.fullmatch(text)) and ambiguous[1] not in decimal_marks:
        raise DinoExtendError(
            f'{row.where}: the "{ambiguous[1]}" in {key} {text} could mark thousands or decimals. '
            "Save the file with commas between the cells, and numbers such as 1234.5"
        )
    try:
        return float(_THOUSANDS_MARK.sub("", text).replace(",", "."))
    except ValueError:
        raise DinoExtendError(f'{row.where}: {key} is "{text}", not a number') from None


def _image_size(rows: Sequence[_Row], decimal_marks: set[str]) -> tuple[int, int] | None:
    """None also where `width` and `height` are those of each box, as some tables have it."""
    sizes = {}
    for row in rows:
        with suppress(DinoExtendError):  # a size is optional, and a bad corner is reported with its box
            width, height, left, top, right, bottom = (
                _number(row, key, decimal_marks) for key in ("width", "height", *_CORNERS)
            )
            is_of_box = abs(right - left - width) <= 1 and abs(bottom - top - height) <= 1
            if not is_of_box and (size := stated_size(width, height)):
                sizes[size] = row.where
    if len(sizes) > 1:
        (size, where), (other, other_where), *_ = sizes.items()
        raise DinoExtendError("{}: the image is {} x {}, but {} has {} x {}".format(where, *size, other_where, *other))
    return next(iter(sizes), None)


def _read_box(row: _Row, labels: Collector, decimal_marks: set[str]) -> None:
    if not any(row.cells.get(key) for key in ("class", *_CORNERS)):
        return
    corners = tuple(_number(row, key, decimal_marks) for key in _CORNERS)
    if not row.cells.get("class"):
        raise DinoExtendError(f"{row.where}: the box has no class")
    labels.add_box(row.cells["class"], corners, crowd=row.cells.get("crowd") in YES)
