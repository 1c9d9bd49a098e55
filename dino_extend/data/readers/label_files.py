"""What the readers share: limits, opening files, and pairing label files with images."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.memory import reading
from dino_extend.core.nesting import parse_json
from dino_extend.data.images import ImageFolder, files_below
from dino_extend.data.input_files import MAX_LABEL_BYTES, read_bytes, read_text
from dino_extend.data.media import kind_of

MAX_COCO_BYTES = 4 * 2**30  # and for any other file that covers many images
MAX_FRACTION = 1.5  # boxes may stick out of the image a little
CSV_COLUMNS = "filename, class, xmin, ymin, xmax and ymax"
FORMATS = f"COCO, Pascal VOC, YOLO, KITTI, labelme, CVAT XML, Label Studio, and CSV with the columns {CSV_COLUMNS}"
YES = (1, "1", "true", "True", "TRUE")
_NOT_LABELS = frozenset({"classes", "labels", "license", "notes", "readme", "test", "train", "val", "valid"})
_NEVER_LABELS = re.compile(
    r"(^|/)(readme|licen[cs]e|classes|thumbs|desktop)(\.|$)|\.(md|names|py|ipynb|pth?|ckpt|onnx|safetensors)$",
    re.IGNORECASE,
)
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


def unknown_format(path: Path, fix: str = "Convert or export the labels to one of those.") -> DinoExtendError:
    return DinoExtendError(f"{path} is in no format that can be read. The formats are {FORMATS}. {fix}")


def read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the fields of each line that is not blank. What a comment is depends on the format."""
    text = read_text(path)
    return [(number, fields) for number, fields in enumerate(map(str.split, text.splitlines()), start=1) if fields]


def read_json(path: Path, limit: int = MAX_LABEL_BYTES) -> Any:
    try:
        with reading(path):
            return parse_json(read_bytes(path, limit), path)
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise DinoExtendError(f"{path} is not valid JSON: {error}. Correct it, or export it again.") from error


def read_xml(path: Path, limit: int = MAX_COCO_BYTES) -> ElementTree.Element:
    try:
        with reading(path):
            data = read_bytes(path, limit)
            declared = _DECLARED_ENCODING.match(data)  # expat has no multi-byte encodings, such as GBK or Shift_JIS
            return ElementTree.fromstring(data.decode(declared[1].decode()).lstrip() if declared else data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DinoExtendError(f"{path} is not valid XML in the encoding it declares, else UTF-8: {error}") from error


def tag_of(element: ElementTree.Element) -> str:
    """Without its namespace."""
    return element.tag.rpartition("}")[2]


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Tools write null, 0 or nothing for a size that they do not know."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(size) else None


def names_in(folder: Path, suffix: str | tuple[str, ...]) -> list[str]:
    return [name for name in files_below(folder) if name.lower().endswith(suffix)]


def pair_with_images(folder: Path, suffix: str, images: ImageFolder) -> Iterator[tuple[Path, str, list[str]]]:
    """Each label file, its relative name without the suffix, and the images that have that stem."""
    for name in names_in(folder, suffix):
        stem = name[: -len(suffix)]
        fits = images.with_stem(stem)
        # Exports put class lists, lists of images and notes among the labels.
        if fits or Path(name).name.partition(".")[0].lower() not in _NOT_LABELS:
            yield folder / name, stem, fits


def likely_label_files(folder: Path, names: Sequence[str], images: ImageFolder) -> list[str]:
    """Those of a folder's files that could hold labels of any format: first those named after images, then by size."""
    paths = [folder / name for name in names if not _NEVER_LABELS.search(name) and not kind_of(folder / name)]
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    ranked = sorted(filter(sizes.get, sizes), key=lambda path: (not images.with_stem(path.stem), -sizes[path]))
    return [path.relative_to(folder).as_posix() for path in ranked]


def only_image(stem: str, fits: Sequence[str], stated: str = "") -> str:
    """With no image the stem stands in, and is reported as missing along with the rest.

    The name that a label file states goes stale when files are renamed, so it only settles what the stem cannot.
    """
    if stated and len(fits) != 1:
        return stated
    if len(fits) > 1:
        raise DinoExtendError(f"The labels of {stem} fit {' and '.join(fits)}. Rename or remove all but one.")
    return fits[0] if fits else stem
