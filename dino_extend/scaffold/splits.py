"""Which annotations are for training, validation and test. Nothing ambiguous is guessed."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dino_extend.core.classes import short_list
from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.readers import read_coco
from dino_extend.data.readers.label_files import MAX_COCO_BYTES, read_bytes, read_lines
from dino_extend.data.source import Source
from dino_extend.scaffold.tree import DatasetTree, is_label_folder, role_of, shared_words
from dino_extend.spec import DataSource

_COCO_WITHOUT_BOXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_LINE_WITH_A_BOX = re.compile(
    rb"^[^:\n]+?([ \t]+-?[\d.]+(e[-+]?\d+)?){4}\s*$", re.MULTILINE
)  # KITTI's calib has colons
_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names *:", re.MULTILINE)

PART_KEY = "dino_extend_part"  # marks a split that `init` wrote, whose images are in its source too

_LISTS = {"train": ("train.txt",), "val": ("val.txt", "valid.txt", "validation.txt")}
_OTHER_VOC_TASKS = {"Layout", "Segmentation", "Action"}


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
        if path.suffix.lower() in (".xml", ".txt") and path.stem.casefold() in tree.images:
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
    names = [image.file_name for image in read_coco(path, Findings()).images] if candidate.is_coco else []
    stems = [name.rpartition(".")[0] or name for name in names or candidate.label_files]
    image_dir = tree.root / tree.image_folder(candidate.name, stems)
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
    is_coco = isinstance(contents, dict) and "images" in contents and bool(contents.get("annotations"))
    return is_coco and PART_KEY not in contents


def _has_labels(folder: Path, names: Sequence[str]) -> bool:
    return any(name.lower().endswith(".xml") or _LINE_WITH_A_BOX.search(read_bytes(folder / name)) for name in names)


def _yolo_names(candidate: Candidate, tree: DatasetTree) -> Path | None:
    """The reader looks for the usual file names. Ultralytics' file is often named after the dataset instead."""
    paths = [tree.root / name for name in tree.files if name.lower().endswith((".yaml", ".yml", ".names"))]
    found = [path for path in paths if path.suffix == ".names" or _NAMES_KEY.search(read_bytes(path))]
    return found[0] if len(found) == 1 and candidate.label_files[0].lower().endswith(".txt") else None


def listed_splits(tree: DatasetTree, source: Source) -> dict[str, list[int]]:
    """By role, the indices of the images of `source`. Empty unless one list each names some for both roles."""
    stems = [_stem(image.file_name) for image in source.annotations.images]
    splits = {}
    for role, file_names in _LISTS.items():
        paths = [path for path in map(PurePosixPath, tree.files) if path.name.lower() in file_names]
        paths = [path for path in paths if path.parent.name not in _OTHER_VOC_TASKS]
        listed = _read_list(tree.root / paths[0]) if len(paths) == 1 else set()
        splits[role] = [index for index, stem in enumerate(stems) if stem in listed]
    return splits if all(splits.values()) else {}


def as_coco(source: Source, images: list[int]) -> dict[str, Any]:
    """The images at these indices. A COCO file keeps its ids and all its fields; otherwise ids count from 1."""
    annotations = source.annotations
    if source.spec.json_file:
        part = _part_of(source.spec.json_file, {_id_text(annotations.images[index].id) for index in images})
        return part | {PART_KEY: True}
    coco = CocoWriter({number: category.name for number, category in enumerate(annotations.categories, 1)})
    for index in images:
        width, height = source.files.sizes[index].tolist()
        coco.add_image(index + 1, file_name=annotations.images[index].file_name, width=width, height=height)
    boxes = annotations.boxes.select(np.isin(annotations.boxes.images, images))
    columns = zip(boxes.images.tolist(), boxes.categories.tolist(), coco_boxes(boxes.corners), boxes.crowd, strict=True)
    for image, category, bbox, crowd in columns:
        coco.add_box(image + 1, category + 1, bbox, iscrowd=crowd)
    return coco.to_json() | {PART_KEY: True}


def _part_of(path: Path, image_ids: set[str]) -> dict[str, Any]:
    contents = json.loads(read_bytes(path, MAX_COCO_BYTES))
    return contents | {
        section: [entry for entry in contents.get(section) or [] if _id_text(entry.get(key)) in image_ids]
        for section, key in (("images", "id"), ("annotations", "image_id"))
    }


def _id_text(identifier: object) -> str:
    """To the reader, 1, 1.0 and "1" are one id."""
    return str(identifier).strip().removesuffix(".0")


def _read_list(path: Path) -> set[str]:
    """A line is an image's stem, which may hold dots, or its path."""
    lines = [" ".join(fields) for _, fields in read_lines(path)]
    return {*map(str.casefold, lines), *map(_stem, lines)}


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem.casefold()


def choose_splits(tree: DatasetTree) -> dict[str, Candidate]:
    """By role. There is always a training split."""
    candidates = find_candidates(tree)
    splits = {"train": _training_split(candidates, tree)}
    for role in ("val", "test"):
        others = [other for other in candidates if other.role == role and other != splits["train"]]
        nearest = _nearest(others, splits["train"])
        if len(nearest) == 1:
            splits[role] = nearest[0]
        elif nearest:
            notice(f"The {role} set could be any of {_names(nearest)}. Add one as dataset.{role}_data_sources.")
    return splits


def _training_split(candidates: Sequence[Candidate], tree: DatasetTree) -> Candidate:
    data = tree.root / tree.given
    if data.is_file() and data.suffix.lower() == ".json":
        return Candidate(tree.given)
    given = PurePosixPath(tree.given).parent.as_posix() if data.is_file() else tree.given  # a label, or data.yaml
    within = [other for other in candidates if PurePosixPath(other.name).is_relative_to(given)]
    if not within:
        raise DinoExtendError(
            f"Found no annotations in {data}: no COCO file with boxes, and no Pascal VOC, YOLO or KITTI files "
            "that are named after images. Export the data in one of those formats, along with its images."
        )
    likely = _with_role(within, "train") or _with_role(within, None) or within
    if len(likely) > 1:
        raise DinoExtendError(
            f"The training set in {data} could be any of {_names(likely)}. "
            f"Give the right one as DATA, such as {tree.root / likely[0].name}."
        )
    return likely[0]


def _with_role(candidates: Sequence[Candidate], role: str | None) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.role == role]


def _nearest(candidates: Sequence[Candidate], train: Candidate) -> list[Candidate]:
    """instances_val2017.json goes with instances_train2017.json, and not with the files of 2014."""

    def likeness(other: Candidate) -> tuple[bool, int]:
        return other.is_coco == train.is_coco, shared_words(other.name, train.name)

    return [other for other in candidates if likeness(other) == max(map(likeness, candidates))]


def _names(candidates: Sequence[Candidate]) -> str:
    return short_list([candidate.name for candidate in candidates])
