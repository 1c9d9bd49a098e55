"""The sources of each split. One that is only some of a source's images is copied to a COCO file."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import coco_boxes
from dino_extend.core.files import write_text
from dino_extend.data.readers.coco import id_key, load_json
from dino_extend.data.readers.label_files import read_lines
from dino_extend.data.source import Source
from dino_extend.scaffold.holdout import hold_out
from dino_extend.scaffold.tree import DatasetTree, role_of
from dino_extend.spec import DataSource

PART_KEY = "dino_extend_part"  # marks a split that `init` wrote, whose images are in its source too

_LISTS = {"train": ("train.txt",), "val": ("val.txt", "valid.txt", "validation.txt")}
_OTHER_VOC_TASKS = {"Layout", "Segmentation", "Action"}


@dataclass(frozen=True)
class Part:
    source: Source
    reason: str | None = None  # why it has only some of the images of `source.spec`, if so

    def select(self, images: Sequence[int], reason: str) -> "Part":
        kept = np.isin(np.arange(len(self.source.files.paths)), images)
        annotations, files = self.source.annotations.select_images(kept), self.source.files.select(kept)
        return self if kept.all() else Part(replace(self.source, annotations=annotations, files=files), reason)

    def saved(self, path: Path) -> DataSource:
        write_text(path, json.dumps(_as_coco(self.source) | {PART_KEY: True}))  # a NaN stays, for `validate` to report
        return DataSource(image_dir=self.source.spec.image_dir, json_file=path)

    def classes_with_boxes(self) -> list[str]:
        annotations = self.source.annotations
        return [annotations.categories[index].name for index in np.flatnonzero(annotations.box_counts)]


Splits = dict[str, list[Part]]  # by role


def with_validation(splits: Splits, tree: DatasetTree) -> Splits:
    """If there is none: the images that the dataset marks or lists for it, else some that we hold out."""
    if "val" in splits:
        return splits
    splits = _divided(splits, [_by_subset(part.source) for part in splits["train"]])
    if "val" not in splits and len(splits["train"]) == 1 and not splits["train"][0].reason:
        splits = _divided(splits, [_listed(tree, splits["train"][0].source)])
    return splits if "val" in splits else _divided(splits, [_held_out(part.source) for part in splits["train"]])


_Division = tuple[dict[str, list[int]], str]  # by role, the indices of a source's images; and the reason


def _divided(splits: Splits, divisions: Sequence[_Division]) -> Splits:
    divided: Splits = defaultdict(list)
    for part, (by_role, reason) in zip(splits["train"], divisions, strict=True):
        for role, images in by_role.items():
            divided[role].append(part.select(images, reason))
        divided["train"] += [] if by_role else [part]
    return dict(divided) | {role: parts for role, parts in splits.items() if role != "train"}


def _by_subset(source: Source) -> _Division:
    by_role = defaultdict(list)
    for index, image in enumerate(source.annotations.images):
        by_role[role_of(image.subset or "") or "train"].append(index)
    is_divided = len(by_role) > 1 and "train" in by_role
    return by_role if is_divided else {}, f"The splits of {source.annotations.origin} are subsets of one file"


def _listed(tree: DatasetTree, source: Source) -> _Division:
    """Empty unless one list each names some images for both roles."""
    stems = [_stem(image.file_name) for image in source.annotations.images]
    by_role = {}
    for role, file_names in _LISTS.items():
        paths = [path for path in map(PurePosixPath, tree.files) if path.name.lower() in file_names]
        paths = [path for path in paths if path.parent.name not in _OTHER_VOC_TASKS]
        listed = _read_list(tree.root / paths[0]) if len(paths) == 1 else set()
        by_role[role] = [index for index, stem in enumerate(stems) if stem in listed]
    return by_role if all(by_role.values()) else {}, f"The splits of {source.annotations.origin} are lists of images"


def _held_out(source: Source) -> _Division:
    by_role, annotations = hold_out(source), source.annotations
    count = f"{len(by_role.get('val', ())):,} of the {len(annotations.images):,} images of {annotations.origin}"
    return by_role, f"There is no validation set, so {count} are held out"


def _read_list(path: Path) -> set[str]:
    """A line is an image's stem, which may hold dots, or its path."""
    lines = [" ".join(fields) for _, fields in read_lines(path) if not fields[0].startswith("#")]
    return {*map(str.casefold, lines), *map(_stem, lines)}


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem.casefold()


def _as_coco(source: Source) -> dict[str, Any]:
    """A COCO file keeps its ids and all its fields; otherwise ids count from 1."""
    annotations, boxes = source.annotations, source.annotations.boxes
    if annotations.format == "coco" and Path(annotations.origin).is_file():
        return _part_of(Path(annotations.origin), {id_key(image.id) for image in annotations.images})
    coco = CocoWriter({number: category.name for number, category in enumerate(annotations.categories, 1)})
    for number, (image, (width, height)) in enumerate(
        zip(annotations.images, source.files.sizes.tolist(), strict=True)
    ):
        coco.add_image(number + 1, file_name=image.file_name, width=width, height=height)
    columns = zip(boxes.images.tolist(), boxes.categories.tolist(), coco_boxes(boxes.corners), boxes.crowd, strict=True)
    for index, (number, category, bbox, crowd) in enumerate(columns):
        coco.add_box(number + 1, category + 1, bbox, iscrowd=crowd, **boxes.provenance(index))
    return coco.to_json()


def _part_of(path: Path, image_ids: set[str]) -> dict[str, Any]:
    contents = load_json(path)
    return contents | {
        section: [entry for entry in contents.get(section) or [] if id_key(entry.get(key)) in image_ids]
        for section, key in (("images", "id"), ("annotations", "image_id"))
    }
