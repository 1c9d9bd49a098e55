"""The files of a dataset, and what their paths say about them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from dino_extend.core.errors import DinoExtendError
from dino_extend.data.images import ImageFolder, files_below, is_upload
from dino_extend.data.media import Media
from dino_extend.data.readers import format_of_file, format_of_lines
from dino_extend.data.readers.csv_boxes import CSV_SUFFIXES
from dino_extend.data.readers.label_files import FORMATS, likely_label_files, read_json, unknown_format
from dino_extend.data.readers.labelme import embedded_images_advice

_ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LABEL_WORDS = {"annotation", "annotations", "label", "labels"}
_FILLER_WORDS = {"obj", "data", "images"}
_IMAGE_FOLDER = re.compile("image|img|picture|photo|^data$", re.IGNORECASE)


def words_in(path: str) -> list[str]:
    """`annotations/instances_train2017.json` has the words annotations, instances, train, 2017 and json."""
    return re.findall(r"[a-z]+|\d+", path.lower())


def role_of(path: str) -> str | None:
    """The split that a path names: train, val or test. The last such word counts."""
    return next((_ROLES[word] for word in reversed(words_in(path)) if word in _ROLES), None)


def is_label_folder(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words_in(name))


def shared_words(first: str, second: str) -> int:
    return len(
        {_ROLES.get(word, word) for word in words_in(first)} & {_ROLES.get(word, word) for word in words_in(second)}
    )


class NoAnnotationsError(DinoExtendError):
    """A folder has nothing that could be a label."""


class DatasetTree:
    """The dataset that `data` is, or is a part of. Every name is relative to `root`, and "." is `root` itself."""

    def __init__(self, data: Path, skip_broken: bool = False) -> None:
        self.skip_broken = skip_broken  # when its sources are read
        if not data.exists():
            raise DinoExtendError(f"{data} does not exist. Give the dataset's folder, or its training annotations.")
        start = self.root = data if data.is_dir() else data.parent
        while _is_part_of_a_dataset(self.root.name):
            self.root = self.root.parent
        self.given = data.relative_to(self.root).as_posix()
        self.files = _without_results(files_below(start) if start == self.root else _files_around(start, self.root))

    @cached_property
    def folder(self) -> ImageFolder:
        folder = ImageFolder(self.root)
        folder.media = Media.among(self.root, self.files)  # so that it lists no more than we did
        return folder

    @cached_property
    def images(self) -> dict[str, list[PurePosixPath]]:
        """Paths without their suffix, by folded stem. Unreadable media count, so that a check can say what they are."""
        by_stem = defaultdict(list)
        for name in (*self.folder.names, *self.folder.media.others):
            path = PurePosixPath(name).with_suffix("")
            by_stem[path.name.casefold()].append(path)
        for path in map(PurePosixPath, filter(is_upload, self.files)):  # labels under Label Studio's name for the image
            if path.stem.casefold() not in by_stem and (fits := self.folder.with_stem(path.stem)):
                by_stem[path.stem.casefold()] = [PurePosixPath(fit).with_name(path.stem) for fit in fits]
        return dict(by_stem)

    def box_tables(self, others: Iterable[str]) -> list[str]:
        """The CSV files of boxes. A damaged one counts if its name says so, so that it is reported.

        A split's CSV is often made from its `others`, the annotations in other formats, which then go first.
        """
        taken = set() if self.given.lower().endswith(CSV_SUFFIXES) else set(map(role_of, others))
        names = [name for name in self.files if name.lower().endswith(CSV_SUFFIXES) and role_of(name) not in taken]
        formats = {name: format_of_file(self.root / name) for name in names}
        return [
            name
            for name, format in formats.items()
            if format == "csv" or (format == "damaged" and (role_of(name) or is_label_folder(name)))
        ]

    def no_annotations(self) -> DinoExtendError:
        """Why none were found, by the example of the file that is most likely to hold them."""
        data = self.root / self.given
        within = [name for name in self.files if PurePosixPath(name).is_relative_to(self.given)]
        if not (names := likely_label_files(self.root, within, self.folder)):
            return NoAnnotationsError(f"Found no annotations in {data}. Add them, as one of {FORMATS}.")
        path = self.root / names[0]
        is_text = path.suffix.lower() not in (".json", ".xml", *CSV_SUFFIXES)
        format = format_of_lines(path) if is_text else format_of_file(path)
        if format == "labelme" and read_json(path).get("imageData"):
            return DinoExtendError(embedded_images_advice(*[data if data.is_dir() else data.parent] * 2))
        if format == "damaged" and path.suffix.lower() in CSV_SUFFIXES:
            return DinoExtendError(f"Found no annotations in {data}: {path} is not UTF-8 text. Save it as UTF-8.")
        if format == "coco":
            return DinoExtendError(f"Found no annotations in {data}: {path} has no boxes. Export it with them.")
        if format in ("voc", "labelme", "yolo", "kitti"):
            return DinoExtendError(
                f"Found no annotations in {data} that are named after images: {path} needs an image called "
                f"{path.stem}.jpg or the like. Put the images in {self.root}, or a link to their folder."
            )
        return DinoExtendError(f"Found no annotations in {data}. {unknown_format(path)}")

    def image_folder(self, labels: str, stems: Iterable[str]) -> str:
        """The folder of the images that the annotations at `labels` name."""
        paths = (PurePosixPath(self._before_upload(stem.replace("\\", "/"))) for stem in stems)
        wanted = [path for path in paths if path.name.casefold() in self.images]
        holders = [{_folder_holding(found, path) for found in self.images[path.name.casefold()]} for path in wanted]
        counts = Counter(folder for folders in holders for folder in folders)
        if not counts:
            raise DinoExtendError(
                f"None of the images that {self.root / labels} names is in {self.root}. "
                "Put them there, or a link to their folder."
            )
        complete = [folder for folder, count in counts.items() if count == len(wanted)]
        return self._best_of(complete, labels) if complete else self._for_scattered(holders, labels)

    def _before_upload(self, stem: str) -> str:
        fits = self.folder.with_stem(stem) if is_upload(stem) else []
        return PurePosixPath(fits[0]).stem if fits else stem

    def _best_of(self, folders: Sequence[str], labels: str) -> str:
        """Splits often number their images alike, and masks or a second camera reuse the names."""
        ranks = {folder: _rank(folder, labels) for folder in folders}
        best = sorted(folder for folder in folders if ranks[folder] == max(ranks.values()))
        if len(best) > 1:
            raise DinoExtendError(
                f"The images that {self.root / labels} names are in {' and in '.join(best)}. Move all but one of "
                "those away, or write the spec yourself, starting from `dino-extend spec`."
            )
        return best[0]

    def _for_scattered(self, holders: Sequence[set[str]], labels: str) -> str:
        choices = {frozenset(folders) for folders in holders}
        return os.path.commonpath([self._best_of(list(folders), labels) for folders in choices]) or "."


def _rank(folder: str, labels: str) -> tuple[bool, int, bool]:
    is_same_split = role_of(folder) == role_of(labels)
    return is_same_split, shared_words(folder, labels), bool(_IMAGE_FOLDER.search(PurePosixPath(folder).name))


def _folder_holding(image: PurePosixPath, wanted: PurePosixPath) -> str:
    """`image` without the ending that it shares with `wanted`."""
    while wanted.name and image.name.casefold() == wanted.name.casefold():
        image, wanted = image.parent, wanted.parent
    return image.as_posix()


def _is_part_of_a_dataset(folder_name: str) -> bool:
    """Such as train2017, Annotations, label_2 or obj_train_data."""
    words = [word for word in words_in(folder_name) if not word.isdecimal() and word not in _FILLER_WORDS]
    return bool(words) and all(word in _ROLES or word in _LABEL_WORDS for word in words)


def _files_around(start: Path, root: Path) -> list[str]:
    """`root` is above what the user named and could be anything, so only its likely folders are entered."""
    names = []
    for entry in sorted(root.iterdir()):
        if entry.is_file():
            names.append(entry.name)
        elif start.is_relative_to(entry) or _is_part_of_a_dataset(entry.name) or _IMAGE_FOLDER.search(entry.name):
            names += [f"{entry.name}/{name}" for name in files_below(entry)]
    return names


def _without_results(files: Sequence[str]) -> list[str]:
    """Our tasks write images, labels and COCO files too, always beside one of these."""
    marks = ("/status.json", "/add.json", "/review.html")
    outputs = tuple(f"{name.rpartition('/')[0]}/" for name in files if name.endswith(marks))
    return [name for name in files if not name.startswith(outputs)]
