"""Checking boxes against their pictures. Only sound boxes, inside their picture, come out."""

from collections.abc import Iterator

import numpy as np

from dino_extend.data.annotations import Annotations, Boxes
from dino_extend.data.findings import Findings, Level, counted

_SLIGHTLY = 0.05  # of the picture's side
_SMALLEST_SIDE = 0.01  # pixels; less than this could become nothing in float32

_FAULTS: dict[str, tuple[Level, str]] = {
    "bad_box": ("error", "{} with a negative size or a value that is not a finite number. Correct or remove them."),
    "box_outside": ("error", "{} wholly outside the picture. Correct or remove them."),
    "empty_box": ("note", "dropped {} with no area."),
    "box_far_outside": ("warning", "clipped {} lying mostly outside the picture. Check the coordinates."),
    "box_clipped": ("note", "clipped {} to the picture's edge."),
}


def clean_boxes(annotations: Annotations, sizes: np.ndarray, findings: Findings) -> Boxes:
    """`sizes` is (pictures, 2) width and height, with zeros where they are unknown."""
    boxes = annotations.boxes
    limits = np.tile(sizes[boxes.pictures], 2).astype(np.float64)
    if annotations.format == "yolo":
        boxes = boxes.moved_to(boxes.corners * np.where(limits > 0, limits, 1))
    limits[limits == 0] = np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        clipped = boxes.corners.clip(0, limits)
        faults = _faults(boxes.corners, clipped)
        convention = _wrong_convention(annotations.format, boxes, limits)
    kept = ~(faults["bad_box"] | faults["box_outside"] | faults["empty_box"])
    if convention:
        findings.error("box_convention", f"{annotations.origin}: {convention}", _describe(annotations, boxes, kept))
    for kind, (level, text) in _FAULTS.items():
        if faults[kind].any() and not convention:  # otherwise they would only be symptoms
            message = f"{annotations.origin}: {text.format(counted(faults[kind].sum(), 'box'))}"
            findings.add(level, kind, message, _describe(annotations, boxes, faults[kind]))
    return boxes.moved_to(clipped).select(kept)


def _faults(corners: np.ndarray, clipped: np.ndarray) -> dict[str, np.ndarray]:
    """Which boxes have each fault. A box has at most one."""
    sides, visible = corners[:, 2:] - corners[:, :2], clipped[:, 2:] - clipped[:, :2]
    tests = {
        "bad_box": ~np.isfinite(sides).all(1) | (sides < 0).any(1),
        "empty_box": (sides < _SMALLEST_SIDE).any(1),
        "box_outside": (visible < _SMALLEST_SIDE).any(1),
        "box_far_outside": visible.prod(1) < sides.prod(1) / 2,
        "box_clipped": (abs(clipped - corners) > 0.5).any(1),  # less is only rounding
    }
    first = np.select(list(tests.values()), range(len(tests)), default=-1)
    return {kind: first == index for index, kind in enumerate(tests)}


def _wrong_convention(format: str, boxes: Boxes, limits: np.ndarray) -> str | None:
    if format == "yolo" or not len(boxes):
        return None
    written = _as_written(format, boxes.corners)
    if (abs(written) < 1.1).all() and (written % 1 != 0).any():
        return "the boxes look like fractions of the picture, not pixels. Multiply them by its width and height."
    if format == "coco" and _look_like_corners(written, boxes, limits):
        return (
            "the boxes look like corners (left, top, right, bottom), but COCO's are left, top, width, height. "
            "Subtract the first two numbers from the last two."
        )
    return None


def _look_like_corners(written: np.ndarray, boxes: Boxes, limits: np.ndarray) -> bool:
    """They make sense as corners, and either the pictures' edges or their own areas speak against widths."""
    margin = limits * (1 + _SLIGHTLY)
    sides = written[:, 2:] - written[:, :2]
    fit_as_corners = (sides >= 0).all(1) & (written <= margin).all(1)
    stick_out = (boxes.corners > margin).any(1)
    area_of_corners = np.isclose(boxes.areas, sides.prod(1), rtol=1e-3)
    area_of_widths = np.isclose(boxes.areas, written[:, 2:].prod(1), rtol=1e-3)
    return fit_as_corners.mean() > 0.95 and (
        stick_out.mean() > 0.05 or (area_of_corners & ~area_of_widths).mean() > 0.5
    )


def _as_written(format: str, corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], -1) if format == "coco" else corners


def _describe(annotations: Annotations, boxes: Boxes, which: np.ndarray) -> Iterator[str]:
    for index in np.flatnonzero(which):
        with np.errstate(invalid="ignore"):
            numbers = ", ".join(f"{value:g}" for value in _as_written(annotations.format, boxes.corners[index]))
        picture, category = annotations.pictures[boxes.pictures[index]], annotations.categories[boxes.categories[index]]
        yield f"{picture.file_name}: {category.name} [{numbers}]"
