"""Writing a source as FiftyOne lays out COCO: images in `data/`, and `labels.json`."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from dino_extend.core.classes import name_key
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import write_json
from dino_extend.core.findings import Findings, counted
from dino_extend.core.partial_files import partial_path
from dino_extend.data.source import Source, load_source
from dino_extend.fiftyone_bridge.attribution import attributions
from dino_extend.prepare.alignment import align
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.fixed_annotations import as_coco
from dino_extend.prepare.report import raise_on_errors
from dino_extend.spec import DataSource


@dataclass(frozen=True)
class CocoFolder(Displayed):
    image_dir: Path
    json_file: Path
    images: int
    boxes: dict[str, int]  # by class, in id order; crowds aside

    @property
    def source(self) -> dict[str, str]:
        """The folder as a spec's data source."""
        return {"image_dir": str(self.image_dir), "json_file": str(self.json_file)}

    def _paragraphs(self) -> list[object]:
        lines = [(class_id, name, boxes) for class_id, (name, boxes) in enumerate(self.boxes.items())]
        table = Table(("id", "category", "boxes"), lines).shortened("The labels file lists every category.")
        return [table, f"Labels: {self.json_file}\nImages: {self.image_dir} ({counted(self.images, 'file')})"]


def checked_source(spec: DataSource) -> Source:
    """Prints notes and warnings, and raises one DinoExtendError with all the errors."""
    findings = Findings()
    source = load_source("train", spec, findings)
    raise_on_errors(findings)
    for finding in findings.at("note"):
        notice(str(finding))
    for finding in findings.at("warning"):
        warn(str(finding))
    return source


def require_unused(folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise DinoExtendError(f"{folder} is not empty, and is left as it is. Remove it, or choose another folder.")
    except OSError as error:
        raise DinoExtendError(f"Cannot write to {folder}: {error.strerror}. Choose a new or empty folder.") from error


def write_coco_folder(source: Source, classes: Sequence[str], folder: Path, description: str) -> CocoFolder:
    """Each category's id is its place in `classes`. Boxes of other classes are left out."""
    aligned = align(source, classes, Vocabulary({}, ()), Findings())
    names, credits = _distinct_names(source.files.paths), attributions(source.files.paths)
    with _atomic_folder(folder) as partial:
        (partial / "data").mkdir()
        for path, name in zip(source.files.paths, names, strict=True):
            shutil.copyfile(path, partial / "data" / name)
        coco = as_coco(aligned, classes, names, description).to_json()
        images = [image | credit for image, credit in zip(coco["images"], credits, strict=True)]
        write_json(partial / "labels.json", coco | {"images": images}, indent=None)
    boxes = dict(zip(classes, aligned.images.box_counts().tolist(), strict=True))
    return CocoFolder(folder / "data", folder / "labels.json", len(names), boxes)


def _distinct_names(paths: Sequence[str]) -> list[str]:
    """a.jpg, a-2.jpg, a-3.jpg. They differ even on a disk that ignores case."""
    taken: set[str] = set()
    untried: dict[str, Iterator[int]] = {}  # so that a thousand frame.jpg do not each count up from 2
    names = []
    for path in map(Path, paths):
        numbered = (f"{path.stem}-{number}{path.suffix}" for number in untried.setdefault(path.name, count(2)))
        names.append(next(name for name in chain([path.name], numbered) if name_key(name) not in taken))
        taken.add(name_key(names[-1]))
    return names


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    """A folder that takes the place of the new or empty `folder` only once the block has ended well."""
    target = folder.resolve()
    try:
        with partial_path(target, is_folder=True) as partial:
            yield partial
            if target.exists():
                target.rmdir()
            partial.rename(target)
    except OSError as error:
        raise DinoExtendError(
            f"Cannot write {folder}: {error.strerror or error}. Nothing was written. "
            "Free some space or choose a new folder that you can write to."
        ) from error
