"""The sources of each split. One that has only some of a source's images names them in lists, and copies no label."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_together
from dino_extend.core.findings import Findings
from dino_extend.data.image_lists import is_listed, list_contents
from dino_extend.data.images import ImageFolder
from dino_extend.data.source import Source
from dino_extend.spec import DataSource

ROLES = ("train", "val", "test")
SPLIT = "split"  # the kind of the findings on how the splits were chosen


@dataclass(frozen=True, eq=False)
class NewList:
    """A list of images that is yet to be written."""

    name: str
    contents: bytes


@dataclass(frozen=True)
class Part:
    """Some or all of the images of a source. Every mask here is over all of them."""

    whole: Source
    kept: np.ndarray  # bool: the images that the lists leave
    image_list: tuple[Path | NewList, ...] = ()
    exclude_list: tuple[Path | NewList, ...] = ()
    dataset: int = 0  # its number, where several are joined

    @staticmethod
    def of(source: Source) -> "Part":
        return Part(source, np.ones(len(source.files.paths), bool))

    @cached_property
    def source(self) -> Source:
        annotations, files = self.whole.annotations.select_images(self.kept), self.whole.files.select(self.kept)
        return replace(self.whole, annotations=annotations, files=files)

    @cached_property
    def paths(self) -> set[str]:
        return set(map(os.path.normpath, self.source.files.paths))

    @property
    def image_dir(self) -> Path:
        assert self.whole.spec.image_dir
        return self.whole.spec.image_dir

    def among(self, paths: set[str]) -> np.ndarray:
        return np.array([os.path.normpath(path) in paths for path in self.whole.files.paths], bool)

    def listed_in(self, lists: Iterable[Path], findings: Findings) -> np.ndarray:
        return is_listed(self.whole.files.paths, lists, ImageFolder(self.image_dir), findings)

    def new_list(self, name: str, images: np.ndarray) -> NewList:
        return NewList(name, list_contents(compress(self.whole.files.paths, images), self.image_dir))

    def only(self, images: np.ndarray, *lists: Path | NewList) -> "Part":
        """`lists` name the `images`."""
        return replace(self, kept=self.kept & images, image_list=lists)

    def without(self, images: np.ndarray, *lists: Path | NewList) -> "Part":
        return replace(self, kept=self.kept & ~images, exclude_list=(*dict.fromkeys([*self.exclude_list, *lists]),))

    def labelled_classes(self) -> list[str]:
        return [self.whole.annotations.categories[index].name for index in self.whole.boxed_categories]


Splits = dict[str, list[Part]]  # by role


def save_sources(splits: Splits, spec: Path) -> dict[str, list[DataSource]]:
    """By role, the sources for a spec at the absolute path `spec`. Their new lists are written beside it."""
    lists = (one for parts in splits.values() for part in parts for one in (*part.image_list, *part.exclude_list))
    paths: dict[NewList, Path] = {}
    uses = Counter[str]()
    for new in dict.fromkeys(one for one in lists if isinstance(one, NewList)):
        uses[new.name] += 1
        # Not .txt, which would pass for a label file in a YOLO folder.
        paths[new] = spec.with_name(f"{spec.stem}.{numbered(new.name, uses[new.name])}.list")
    refuse_existing(path for new, path in paths.items() if not _holds(path, new.contents))
    write_together({path: new.contents for new, path in paths.items()})
    return {role: [_source_of(part, parts, paths) for part in parts] for role in ROLES if (parts := splits.get(role))}


def _source_of(part: Part, split: Sequence[Part], paths: Mapping[NewList, Path]) -> DataSource:
    keys: dict[str, object] = {
        key: [paths[one] if isinstance(one, NewList) else one for one in lists]
        for key, lists in (("image_list", part.image_list), ("exclude_list", part.exclude_list))
        if lists
    }
    return part.whole.spec.model_copy(update=keys | labelled_classes_key(part, split))


def labelled_classes_key(part: Part, split: Sequence[Part]) -> dict[str, object]:
    """The folders of one dataset's split were labelled alike, so a class with no box in one of them is absent there."""
    alike = (other for other in split if other.dataset == part.dataset)
    labelled = list(dict.fromkeys(name for other in alike for name in other.labelled_classes()))
    return {"labelled_classes": labelled} if len(labelled) > len(set(part.labelled_classes())) else {}


def _holds(path: Path, contents: bytes) -> bool:
    """As after a run that was interrupted before it wrote the spec."""
    return path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == contents


def numbered(name: str, number: int) -> str:
    """val, val_2 and so on."""
    return f"{name}_{number}" if number > 1 else name


def refuse_existing(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise DinoExtendError(f"{path} already exists, and is left as it is. Choose another name with --output.")
