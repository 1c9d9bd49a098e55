"""Which annotations are for training, validation and test. Nothing ambiguous is guessed."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dino_extend.core.classes import short_list
from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.findings import Findings
from dino_extend.data.media import describe_left_out
from dino_extend.data.readers import format_of_file, format_of_json, read_annotation_file
from dino_extend.data.readers.coco import load_json
from dino_extend.data.readers.label_files import read_bytes
from dino_extend.data.readers.yolo_names import YAML_SUFFIXES
from dino_extend.data.source import load_source
from dino_extend.scaffold.parts import SPLIT, Part, Splits
from dino_extend.scaffold.stated import with_stated_splits
from dino_extend.scaffold.tree import DatasetTree, is_label_folder, role_of, shared_words
from dino_extend.scaffold.ultralytics import find_data_yaml, names_for, stated_splits
from dino_extend.spec import DataSource

_PART_KEY = "dino_extend_part"  # marks a copy of a split that an earlier release wrote, perhaps beside the data
_COCO_WITHOUT_BOXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
# KITTI's calibration files have a colon after the first word.
_LINE_WITH_A_BOX = re.compile(rb"^(?!\S*:\s).+?([ \t]+-?[\d.]+(e[-+]?\d+)?){4}(?!\S)", re.MULTILINE)
_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names *:", re.MULTILINE)
_SHARD = re.compile(r"(.*-shard-)\d+(-of-\d+\.json)")  # as TAO names them


@dataclass(frozen=True)
class Candidate:
    name: str  # a file that covers many images, a pattern of such files, or a folder of label files
    label_files: tuple[str, ...] = ()  # relative to that folder

    @property
    def role(self) -> str | None:
        return role_of(self.name)

    @property
    def is_folder(self) -> bool:
        return bool(self.label_files)

    @property
    def has_text_files(self) -> bool:
        return any(name.lower().endswith(".txt") for name in self.label_files)


def find_splits(data: Path, findings: Findings, *, skip_broken: bool = False) -> Splits:
    """The splits that the dataset at the absolute path `data` states. There is always one for training.

    Prints and writes nothing.
    """
    tree = DatasetTree(data, skip_broken)
    splits = with_stated_splits(_load_sources(tree, findings), tree, findings)
    if left_out := tree.folder.media.left_out():
        findings.warn("unsupported_media", *describe_left_out(left_out))
    return splits


def _load_sources(tree: DatasetTree, findings: Findings) -> Splits:
    """As a YOLO dataset's data.yaml states them, else as the paths suggest."""
    candidates = _find_candidates(tree)
    is_yolo = not candidates or tree.given.lower().endswith(YAML_SUFFIXES) or any(c.has_text_files for c in candidates)
    if is_yolo and (data_yaml := find_data_yaml(tree)):
        return stated_splits(data_yaml, tree, findings)
    return {
        role: [Part.of(load_source(role, _source_of(found, tree), findings, skip_broken=tree.skip_broken))]
        for role, found in _choose_splits(candidates, tree, findings).items()
    }


def _find_candidates(tree: DatasetTree) -> list[Candidate]:
    by_folder = defaultdict(list)
    for path in map(PurePosixPath, tree.files):
        if path.suffix.lower() in (".xml", ".txt", ".json") and path.stem.casefold() in tree.images:
            folder = _label_folder(path)
            by_folder[folder].append(path.relative_to(folder).as_posix())
    folders = {folder: names for folder, names in by_folder.items() if _has_labels(tree.root / folder, names)}
    label_files = {(folder / name).as_posix() for folder, names in folders.items() for name in names}
    files = [name for name in tree.files if name not in label_files and _covers_many_images(tree.root / name)]
    files += tree.box_tables([*files, *map(str, folders)])
    return [
        *map(Candidate, dict.fromkeys(map(_with_other_shards, files))),
        *(Candidate(folder.as_posix(), tuple(names)) for folder, names in folders.items()),
    ]


def _with_other_shards(name: str) -> str:
    path = PurePosixPath(name)
    shard = _SHARD.fullmatch(path.name)
    return path.with_name(f"{glob.escape(shard[1])}*{shard[2]}").as_posix() if shard else name


def _source_of(candidate: Candidate, tree: DatasetTree) -> DataSource:
    path = tree.root / candidate.name
    if candidate.is_folder:
        image_dir = tree.image_folder(candidate.name, [name.rpartition(".")[0] for name in candidate.label_files])
        return DataSource(image_dir=tree.root / image_dir, label_dir=path, class_names=_yolo_names(candidate, tree))
    names = [image.file_name for image in read_annotation_file(path, tree.folder, Findings()).images]
    names = [
        Path(fits[0]).name if {"?", "%"} & set(name) and (fits := tree.folder.find(name)) else name for name in names
    ]
    image_dir = tree.image_folder(candidate.name, [name.rpartition(".")[0] or name for name in names])
    key = "label_dir" if path.suffix.lower() == ".xml" else "json_file"
    return DataSource.model_validate({"image_dir": tree.root / image_dir, key: path})


def _label_folder(file: PurePosixPath) -> PurePosixPath:
    """labels/train/day1/a.txt is one of labels/train, and labels/day1/a.txt one of labels."""
    within_labels = [folder for folder in file.parents if any(map(is_label_folder, folder.parts))]
    named = (folder for folder in within_labels if role_of(folder.name) or is_label_folder(folder.name))
    return next(named, file.parent)


def _covers_many_images(path: Path) -> bool:
    if path.suffix.lower() == ".xml":
        found = format_of_file(path)
        return found == "cvat" or (found == "damaged" and path.name == "annotations.xml")
    if path.suffix.lower() != ".json" or path.name.startswith(_COCO_WITHOUT_BOXES):
        return False
    try:
        contents = load_json(path)
    except OutOfMemoryError:
        raise
    except DinoExtendError:
        return True  # so that a damaged split is reported, and not passed over
    found = format_of_json(contents)
    return found == "label_studio" or (
        found == "coco" and bool(contents.get("annotations")) and _PART_KEY not in contents
    )


def _has_labels(folder: Path, names: Sequence[str]) -> bool:
    return any(
        _LINE_WITH_A_BOX.search(read_bytes(folder / name))
        if name.lower().endswith(".txt")
        else format_of_file(folder / name) in ("voc", "labelme", "damaged")
        for name in names
    )


def _yolo_names(candidate: Candidate, tree: DatasetTree) -> Path | None:
    """The reader looks for the usual file names. Ultralytics' file is often named after the dataset instead."""
    paths = [tree.root / name for name in tree.files if name.lower().endswith((".yaml", ".yml", ".names"))]
    found = [path for path in paths if path.suffix == ".names" or _NAMES_KEY.search(read_bytes(path))]
    found = [path for path in found if path == tree.root / tree.given] or found
    return (
        names_for(tree.root / candidate.name, found[0], tree) if len(found) == 1 and candidate.has_text_files else None
    )


def _choose_splits(candidates: Sequence[Candidate], tree: DatasetTree, findings: Findings) -> dict[str, Candidate]:
    splits = {"train": _training_split(candidates, tree)}
    for role in ("val", "test"):
        others = [other for other in candidates if other.role == role and other != splits["train"]]
        nearest = _nearest(others, splits["train"])
        if len(nearest) == 1:
            splits[role] = nearest[0]
        elif nearest:
            message = f"The {role} set could be any of {_names(nearest)}. Add one as dataset.{role}_data_sources."
            findings.note(SPLIT, message)
    return splits


def _training_split(candidates: Sequence[Candidate], tree: DatasetTree) -> Candidate:
    data = tree.root / tree.given
    is_json = data.is_file() and data.suffix.lower() == ".json"
    if Candidate(tree.given) in candidates or (is_json and format_of_file(data) != "labelme"):
        return Candidate(tree.given)
    given = PurePosixPath(tree.given).parent.as_posix() if data.is_file() else tree.given  # a label, or data.yaml
    within = [other for other in candidates if PurePosixPath(other.name).is_relative_to(given)]
    if not within:
        raise tree.no_annotations()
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
        return other.is_folder == train.is_folder, shared_words(other.name, train.name)

    return [other for other in candidates if likeness(other) == max(map(likeness, candidates))]


def _names(candidates: Sequence[Candidate]) -> str:
    return short_list([candidate.name for candidate in candidates])
