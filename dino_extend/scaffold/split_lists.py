"""Splits that are lists of pictures, as in Pascal VOC's ImageSets. A source is a whole folder, so each becomes COCO."""

from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dino_extend.data.readers.label_files import read_lines
from dino_extend.data.source import Source
from dino_extend.scaffold.tree import DatasetTree

_LISTS = {"train": ("train.txt",), "val": ("val.txt", "valid.txt", "validation.txt")}
_OTHER_VOC_TASKS = {"Layout", "Segmentation", "Action"}


def listed_splits(tree: DatasetTree, source: Source) -> dict[str, list[int]]:
    """By role, the indices of the pictures of `source`. Empty unless one list each names some for both roles."""
    stems = [_stem(picture.file_name) for picture in source.annotations.pictures]
    splits = {}
    for role, file_names in _LISTS.items():
        paths = [path for path in map(PurePosixPath, tree.files) if path.name.lower() in file_names]
        paths = [path for path in paths if path.parent.name not in _OTHER_VOC_TASKS]
        listed = _read_list(tree.root / paths[0]) if len(paths) == 1 else set()
        splits[role] = [index for index, stem in enumerate(stems) if stem in listed]
    return splits if all(splits.values()) else {}


def as_coco(source: Source, pictures: list[int]) -> dict[str, Any]:
    annotations, sizes = source.annotations, source.files.sizes.tolist()
    boxes = annotations.boxes.select(np.isin(annotations.boxes.pictures, pictures))
    columns = zip(boxes.pictures.tolist(), boxes.categories.tolist(), boxes.corners.tolist(), boxes.crowd, strict=True)
    return {
        "categories": [{"id": number, "name": kind.name} for number, kind in enumerate(annotations.categories, 1)],
        "images": [
            {"id": index + 1, "file_name": annotations.pictures[index].file_name}
            | {"width": sizes[index][0], "height": sizes[index][1]}
            for index in pictures
        ],
        "annotations": [
            {"id": number, "image_id": picture + 1, "category_id": category + 1, "iscrowd": int(crowd)}
            | {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            for number, (picture, category, (left, top, right, bottom), crowd) in enumerate(columns, 1)
        ],
    }


def _read_list(path: Path) -> set[str]:
    """A line is a picture's stem, which may hold dots, or its path."""
    lines = [" ".join(fields) for _, fields in read_lines(path)]
    return {*map(str.casefold, lines), *map(_stem, lines)}


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem.casefold()
