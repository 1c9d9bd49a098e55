"""What the readers share: limits, opening files, and pairing label files with images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dino_extend.core.classes import name_key
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Category, ImageRecord
from dino_extend.data.images import ImageFolder, files_below

MAX_COCO_BYTES = 4 * 2**30
MAX_LABEL_BYTES = 64 * 2**20
_NOT_LABELS = frozenset({"classes", "labels", "license", "notes", "readme", "test", "train", "val", "valid"})


def read_bytes(path: Path, limit: int = MAX_LABEL_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise DinoExtendError(f"{path} is over the limit of {limit // 2**20:,} MiB. Split it into smaller files.")
        return path.read_bytes()
    except OSError as error:
        raise DinoExtendError(f"Cannot read {path}: {error.strerror}. Correct the path in the spec.") from error


def read_lines(path: Path) -> list[tuple[int, list[str]]]:
    """The number and the fields of each line that is neither blank nor a comment."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    lines = enumerate(map(str.split, text.splitlines()), start=1)
    return [(number, fields) for number, fields in lines if fields and not fields[0].startswith("#")]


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


def only_image(stem: str, fits: Sequence[str]) -> str:
    """With no image the stem stands in, and is reported as missing along with the rest."""
    if len(fits) > 1:
        raise DinoExtendError(f"The labels of {stem} fit {' and '.join(fits)}. Rename or remove all but one.")
    return fits[0] if fits else stem


def without_label_file(labelled: Sequence[ImageRecord], images: ImageFolder) -> list[str]:
    taken = {image.file_name for image in labelled}
    return [name for name in images.names if name not in taken]


def note_unused_images(folder: Path, labelled: Sequence[ImageRecord], images: ImageFolder, findings: Findings) -> None:
    if unused := without_label_file(labelled, images):
        message = f"{images.path}: left out {counted(len(unused), 'image')} with no label file in {folder}."
        findings.note("no_label_file", message, unused)


class Problems(list[str]):
    """The faults of one source's label files, so that a thousand alike make one finding."""

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except DinoExtendError as error:
            self.append(str(error))

    def report(self, folder: Path, expected: str, findings: Findings) -> None:
        if self:
            findings.error("bad_label", f"{folder}: {counted(len(self), 'label')} cannot be read. {expected}", self)


class NamedCategories:
    """Categories for formats that have names and no ids. They are numbered as they turn up."""

    def __init__(self) -> None:
        self.categories: list[Category] = []
        self._indices: dict[str, int] = {}

    def index(self, name: str) -> int:
        index = self._indices.setdefault(name_key(name), len(self.categories))
        if index == len(self.categories):
            self.categories.append(Category(index + 1, name))
        return index
