"""Categories such as KITTI's DontCare, which mark a region that may hold objects of any class."""

import re
from dataclasses import replace
from itertools import compress

import numpy as np

from dino_extend.core.classes import name_key, short_quoted
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations

# Of a name's letters and digits: KITTI's DontCare, labelme's __ignore__ and VisDrone's "ignored regions".
_NAME = re.compile("dontcare|donotcare|ignore|ignored?regions?")


def with_ignore_regions(annotations: Annotations, findings: Findings) -> Annotations:
    """Without such categories. Each of their boxes becomes an ignore region of the other categories."""
    categories, boxes = annotations.categories, annotations.boxes
    marks = np.array([bool(_NAME.fullmatch(re.sub(r"[\W_]", "", name_key(one.name)))) for one in categories])
    if not marks.any():
        return annotations
    is_region = marks[boxes.categories]
    if count := is_region.sum():
        names = short_quoted(one.name for one in compress(categories, marks))
        message = f"took {counted(count, 'box')} of {names} as ignore regions, neither object nor background."
        findings.note("ignore_regions", f"{annotations.origin}: {message}")

    indices, box_categories = _with_copies(annotations, marks)
    new_index = (~marks).cumsum() - 1
    crowd = (boxes.crowd | is_region)[indices]
    boxes = replace(boxes.select(indices), categories=new_index[box_categories], crowd=crowd)
    moved = {old: int(new_index[old]) for old in np.flatnonzero(~marks).tolist()}
    images = [image.with_categories_at(moved) for image in annotations.images]
    return replace(annotations, categories=list(compress(categories, ~marks)), images=images, boxes=boxes)


def _with_copies(annotations: Annotations, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and categories of the objects, and then of each region for each category that its image covers.

    A region of any other category would claim that the image was checked for it.
    """
    boxes, with_boxes = annotations.boxes, ~marks & (annotations.box_counts > 0)
    covered = np.flatnonzero(with_boxes if with_boxes.any() else ~marks).tolist()  # negatives cover every category
    objects = np.flatnonzero(~marks[boxes.categories])
    boxed = set(zip(boxes.images[objects].tolist(), boxes.categories[objects].tolist(), strict=True))
    copies = []
    for index in np.flatnonzero(marks[boxes.categories]).tolist():
        image = int(boxes.images[index])
        if (absent := annotations.images[image].absent) is None:
            copies += [(index, category) for category in covered]
        else:
            checked = {*absent, *(category for category in covered if (image, category) in boxed)}
            copies += [(index, category) for category in sorted(checked) if not marks[category]]
    indices, categories = np.array(copies, dtype=np.int64).reshape(-1, 2).T
    return np.concatenate([objects, indices]), np.concatenate([boxes.categories[objects], categories])
