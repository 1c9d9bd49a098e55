"""The upright box around each shape that labelling tools draw, and the notes that say where one was taken."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from dino_extend.core.findings import MAX_CASES_KEPT, Findings, counted

Corners = tuple[float, ...]  # left, top, right, bottom

_NOTES = {  # by kind: what is counted, and what was done
    "rotated_boxes": ("rotated box", "took the upright box around {}."),
    "derived_boxes": ("outline", "took the box around {}."),
    "extra_fields": ("box", "ignored what follows {}, such as a score or a track id."),
    "other_shapes": ("shape", "left out {} with no extent, such as a point or a line."),
    "unlabelled_samples": ("task", "left out {} with no finished annotation."),
    "several_annotations": ("task", "took the annotation marked as ground truth, else the latest, of {} with several."),
}


class Adjustments:
    """What a reader took with a note, so that a thousand alike make one finding."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._cases: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, case: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= MAX_CASES_KEPT:
            self._cases[kind].append(case)

    def report(self, origin: object, findings: Findings) -> None:
        for kind, count in self._counts.items():
            noun, text = _NOTES[kind]
            findings.note(kind, f"{origin}: {text.format(counted(count, noun))}", dict.fromkeys(self._cases[kind]))


def around_points(points: Any) -> Corners:
    """`points` is pairs of x and y, nested or flat. Raises ValueError or TypeError for anything else."""
    table = np.asarray(points, dtype=np.float64)
    if table.ndim != 1 and table.shape[1:] != (2,):
        raise ValueError("not pairs of numbers")
    table = table.reshape(-1, 2)
    return (*table.min(0).tolist(), *table.max(0).tolist())


def around_rotated(corners: Corners, degrees: float, pivot: tuple[float, float] | None = None) -> Corners:
    """The box is turned clockwise about `pivot`, by default its centre."""
    left, top, right, bottom = corners
    x, y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(across - x, down - y) for across in (left, right) for down in (top, bottom)]
    return around_points([(x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets])


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def around_segmentation(segmentation: Any) -> Corners | None:
    """COCO's polygons or run-length mask. None if it is neither, or is empty."""
    try:
        if isinstance(segmentation, dict):
            return _around_mask(segmentation)
        parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
        return around_points([corner for part in parts if part for corner in around_points(part)])
    except (LookupError, TypeError, ValueError, OverflowError):
        return None


def _around_mask(encoded: dict[str, Any]) -> Corners | None:
    from pycocotools import mask

    height, width = map(int, encoded["size"])
    if min(height, width) <= 0:  # pycocotools would divide by zero
        return None
    is_compressed = isinstance(encoded["counts"], str)
    left, top, across, down = mask.toBbox(encoded if is_compressed else mask.frPyObjects(encoded, height, width))
    return (left, top, left + across, top + down) if across else None
