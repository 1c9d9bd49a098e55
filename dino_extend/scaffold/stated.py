"""Splits that a dataset states within one source, as subsets or in lists, and keeping training apart from them all."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from dino_extend.core.classes import short_list
from dino_extend.core.findings import Findings, counted
from dino_extend.data.image_lists import is_own_list
from dino_extend.scaffold.parts import SPLIT, NewList, Part, Splits
from dino_extend.scaffold.tree import DatasetTree, role_of, words_in

_MEASURED = ("val", "test")
_LIST_SUFFIXES = (".txt", ".list", ".lst")
_OTHER_VOC_TASKS = {"Layout", "Segmentation", "Action"}


def with_stated_splits(splits: Splits, tree: DatasetTree, findings: Findings) -> Splits:
    """No training image is in another split, and every other split has boxes."""
    splits = _with_lists(_with_subsets(splits), tree, findings)
    trained = set().union(*(part.paths for part in splits["train"]))
    others: Splits = {}
    for role in filter(splits.get, _MEASURED):
        if trained <= set().union(*(part.paths for part in splits[role])):
            findings.note(SPLIT, f"The {role} set of {tree.root} holds all its training images, so it is not used.")
        else:
            others[role] = splits[role]
    train = [_apart_from(others, part, findings) for part in splits["train"]]
    for role, parts in list(others.items()):
        if not any(len(part.source.annotations.boxes) for part in parts):
            findings.note(SPLIT, f"The {role} images of {tree.root} have no labels, and are left out.")
            del others[role]
    return {"train": [part for part in train if part.kept.any()], **others}


def _with_subsets(splits: Splits) -> Splits:
    """Those that a file gives its own images, as a CVAT project's does."""
    found = defaultdict(list, {role: list(parts) for role, parts in splits.items()})
    for part in splits["train"]:
        roles = np.array([role_of(image.subset or "") or "train" for image in part.whole.annotations.images], str)
        for role in _MEASURED if "train" in roles else ():
            if (images := roles == role).any():
                found[role].append(part.only(images, part.new_list(role, images)))
    return dict(found)


def _with_lists(splits: Splits, tree: DatasetTree, findings: Findings) -> Splits:
    """Such as Darknet's test.txt and Pascal VOC's ImageSets, for the roles that nothing else fills."""
    parts, found = splits["train"], dict(splits)
    if any(part.image_list for part in parts):  # a data.yaml has chosen among the lists
        return splits
    own = set().union(*(part.paths for part in parts))
    # KITTI's test.txt is about the testing folder, whose images are numbered like the training ones.
    elsewhere = {os.path.dirname(name) for name in tree.folder.names if os.path.normpath(tree.root / name) not in own}  # noqa: PTH120
    filled = {*map(role_of, elsewhere), *splits} - {"train"} | ({"train"} if "val" in splits else set())
    for role in (role for role in ("train", *_MEASURED) if role not in filled):
        masks = {path: [part.listed_in([path], Findings()) for part in parts] for path in _lists_for(role, tree)}
        choices = {images.tobytes(): path for path in masks if (images := np.concatenate(masks[path])).any()}
        lists = list(choices.values())
        if len(lists) > 1 and role != "test":
            names = short_list([path.relative_to(tree.root).as_posix() for path in lists])
            advice = "To use one, make it the image_list of that split's source"
            advice += ", and the exclude_list of the training source." if role == "val" else "."
            findings.add("warning", SPLIT, f"The {role} set could be any of {names}, so none is followed. {advice}")
        elif lists:
            listed = [part.only(part.listed_in(lists, findings), *lists) for part in parts]
            found[role] = [part for part in listed if part.kept.any()]
    return found


def _lists_for(role: str, tree: DatasetTree) -> list[Path]:
    """val.txt goes before aeroplane_val.txt, and train.txt before trainval.txt."""
    paths = [path for path in map(PurePosixPath, tree.files) if path.suffix.lower() in _LIST_SUFFIXES]
    paths = [path for path in paths if role_of(path.stem) == role and path.stem.casefold() not in tree.images]
    paths = [path for path in paths if path.parent.name not in _OTHER_VOC_TASKS and not is_own_list(tree.root / path)]

    def rank(path: PurePosixPath) -> tuple[bool, bool]:
        return "trainval" in words_in(path.stem), len(words_in(path.stem)) > 1

    best = min(map(rank, paths), default=None)
    return [tree.root / path for path in paths if rank(path) == best]


def _apart_from(others: Splits, part: Part, findings: Findings) -> Part:
    """It names what it leaves out, and if it can nothing else, so that images that are added later are trained on."""
    taken = np.zeros_like(part.kept)
    for role, other in ((role, other) for role, parts in others.items() for other in parts):
        if not (shared := part.among(other.paths)).any():
            continue
        is_own_split = other.whole is part.whole and not part.image_list
        if not is_own_split and (twice := (shared & part.kept).sum()):
            message = f"{counted(twice, 'image')} of {role} in the training set too, and left out of that."
            findings.note(SPLIT, f"{part.whole.annotations.origin}: {message}")
        part, taken = part.without(shared, *_lists_of(other, shared, part, role)), taken | shared
    if not (unlisted := (~part.kept & ~taken).sum()):
        return replace(part, image_list=())
    lists = short_list([str(path) for path in part.image_list])
    message = f"{counted(unlisted, 'image')} in no split, and left out. To train on any, add them to {lists}."
    findings.note(SPLIT, f"{part.whole.annotations.origin}: {message}")
    return part


def _lists_of(other: Part, shared: np.ndarray, part: Part, role: str) -> tuple[Path | NewList, ...]:
    """What names the `shared` images to `part`. The dataset's own lists or folder follow later changes to the split."""
    if other.whole is part.whole:
        return other.image_list
    own = tuple(one for one in other.image_list if isinstance(one, Path)) or (other.image_dir,)
    return own if (part.listed_in(own, Findings()) == shared).all() else (part.new_list(role, shared),)
