"""What the readers share: limits, opening files, and pairing label files with images."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.memory import reading
from dino_extend.data.images import ImageFolder, files_below

MAX_COCO_BYTES = 4 * 2**30  # and for any other file that covers many images
MAX_LABEL_BYTES = 64 * 2**20
MAX_FRACTION = 1.5  # boxes may stick out of the image a little
YES = (1, "1", "true", "True", "TRUE")
_NOT_LABELS = frozenset({"classes", "labels", "license", "notes", "readme", "test", "train", "val", "valid"})
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise DinoExtendError(f"{path} is over the limit of {limit // 2**20:,} MiB. Split it into smaller files.")
        return path.read_bytes()
    except OSError as error:
        raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Correct the path in the spec.") from error


def read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the fields of each line that is not blank. What a comment is depends on the format."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return [(number, fields) for number, fields in enumerate(map(str.split, text.splitlines()), start=1) if fields]


def read_json(path: Path, limit: int = MAX_LABEL_BYTES) -> Any:
    try:
        with reading(path):
            return json.loads(read_bytes(path, limit))
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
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


def names_in(folder: Path, suffix: str) -> list[str]:
    return [name for name in files_below(folder) if name.lower().endswith(suffix)]


def pair_with_images(folder: Path, suffix: str, images: ImageFolder) -> Iterator[tuple[Path, str, list[str]]]:
    """Each label file, its relative name without the suffix, and the images that have that stem."""
    for name in names_in(folder, suffix):
        stem = name[: -len(suffix)]
        fits = images.with_stem(stem)
        # Exports put class lists, lists of images and notes among the labels.
        if fits or Path(name).name.partition(".")[0].lower() not in _NOT_LABELS:
            yield folder / name, stem, fits


def only_image(stem: str, fits: Sequence[str], stated: str = "") -> str:
    """With no image the stem stands in, and is reported as missing along with the rest.

    The name that a label file states goes stale when files are renamed, so it only settles what the stem cannot.
    """
    if stated and len(fits) != 1:
        return stated
    if len(fits) > 1:
        raise DinoExtendError(f"The labels of {stem} fit {' and '.join(fits)}. Rename or remove all but one.")
    return fits[0] if fits else stem
