"""Everything in a dataset that could be the annotations of a split."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dino_extend.data.findings import Findings
from dino_extend.data.readers import read_coco
from dino_extend.data.readers.label_files import MAX_COCO_BYTES, read_bytes
from dino_extend.scaffold.tree import DatasetTree, is_label_folder, role_of
from dino_extend.spec import DataSource

_COCO_WITHOUT_BOXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_LINE_WITH_A_BOX = re.compile(
    rb"^[^:\n]+?([ \t]+-?[\d.]+(e[-+]?\d+)?){4}\s*$", re.MULTILINE
)  # KITTI's calib has colons
_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names *:", re.MULTILINE)


@dataclass(frozen=True)
class Candidate:
    name: str  # a COCO file or a folder of label files
    label_files: tuple[str, ...] = ()  # relative to that folder

    @property
    def role(self) -> str | None:
        return role_of(self.name)

    @property
    def is_coco(self) -> bool:
        return not self.label_files


def find_candidates(tree: DatasetTree) -> list[Candidate]:
    by_folder = defaultdict(list)
    for path in map(PurePosixPath, tree.files):
        if path.suffix.lower() in (".xml", ".txt") and path.stem.casefold() in tree.pictures:
            folder = _label_folder(path)
            by_folder[folder.as_posix()].append(path.relative_to(folder).as_posix())
    return [
        *(Candidate(name) for name in tree.files if _could_be_coco(tree.root / name)),
        *(
            Candidate(folder, tuple(names))
            for folder, names in by_folder.items()
            if _has_labels(tree.root / folder, names)
        ),
    ]


def source_of(candidate: Candidate, tree: DatasetTree) -> DataSource:
    path = tree.root / candidate.name
    names = [picture.file_name for picture in read_coco(path, Findings()).pictures] if candidate.is_coco else []
    stems = [name.rpartition(".")[0] or name for name in names or candidate.label_files]
    image_dir = tree.root / tree.picture_folder(candidate.name, stems)
    if candidate.is_coco:
        return DataSource(image_dir=image_dir, json_file=path)
    return DataSource(image_dir=image_dir, label_dir=path, class_names=_yolo_names(candidate, tree))


def _label_folder(file: PurePosixPath) -> PurePosixPath:
    """labels/train/day1/a.txt is one of labels/train, and labels/day1/a.txt one of labels."""
    within_labels = [folder for folder in file.parents if any(map(is_label_folder, folder.parts))]
    named = (folder for folder in within_labels if role_of(folder.name) or is_label_folder(folder.name))
    return next(named, file.parent)


def _could_be_coco(path: Path) -> bool:
    if path.suffix.lower() != ".json" or path.name.startswith(_COCO_WITHOUT_BOXES):
        return False
    try:
        contents = json.loads(read_bytes(path, MAX_COCO_BYTES))
    except (ValueError, RecursionError):
        return True  # so that a damaged split is reported, and not passed over
    return isinstance(contents, dict) and "images" in contents and bool(contents.get("annotations"))


def _has_labels(folder: Path, names: Sequence[str]) -> bool:
    return any(name.lower().endswith(".xml") or _LINE_WITH_A_BOX.search(read_bytes(folder / name)) for name in names)


def _yolo_names(candidate: Candidate, tree: DatasetTree) -> Path | None:
    """The reader looks for the usual file names. Ultralytics' file is often named after the dataset instead."""
    paths = [tree.root / name for name in tree.files if name.lower().endswith((".yaml", ".yml", ".names"))]
    found = [path for path in paths if path.suffix == ".names" or _NAMES_KEY.search(read_bytes(path))]
    return found[0] if len(found) == 1 and candidate.label_files[0].lower().endswith(".txt") else None
