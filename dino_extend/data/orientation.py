"""Boxes of images whose stated size is that before EXIF rotation.

Some tools show the upright image and copy the size from its header. Others show it as it is stored. Only boxes that
fit one of the two frames and not the other can tell which.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image

from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations

_EDGE_TOLERANCE = 0.02  # of the image's side
# By EXIF orientation, the way to upright: swap x and y, then mirror left to right, then mirror top to bottom.
_STEPS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}


def made_upright(annotations: Annotations, paths: Sequence[str], sizes: np.ndarray, findings: Findings) -> Annotations:
    """`sizes` is (images, 2), upright. An image whose boxes stay in doubt keeps its stated size."""
    stated = np.array([image.size or (0, 0) for image in annotations.images], dtype=np.float64).reshape(-1, 2)
    swapped = (stated == sizes[:, ::-1]).all(1) & (stated != sizes).any(1)
    steps = _steps_to_upright(paths, swapped)
    swapped &= steps[:, 0]
    if not swapped.any():
        return annotations
    fit_upright, fit_stored = (swapped & _fit(annotations, frame) for frame in (sizes, stated))
    upright, stored = fit_upright & ~fit_stored, fit_stored & ~fit_upright
    if upright.any() and not stored.any():  # one tool drew them all
        upright = swapped
    elif stored.any() and not upright.any():
        unturned = (stated == sizes).all(1)  # its size cannot tell that a square or inverted image is rotated
        others = _steps_to_upright(paths, unturned)
        others[others[:, 0] & (sizes[:, 0] != sizes[:, 1])] = False
        steps, stored = steps | others, swapped | others.any(1)
    upright |= swapped & ~stored & ~np.isin(np.arange(len(sizes)), annotations.boxes.images)

    for which, outcome in ((upright, "fit the upright image, and are kept"), (stored, "are rotated with the image")):
        if which.any():
            message = f"{counted(which.sum(), 'image')} with the size from before EXIF rotation. The boxes {outcome}."
            cases = (annotations.images[index].file_name for index in np.flatnonzero(which))
            findings.note("exif_size", f"{annotations.origin}: {message}", cases)
    boxes, settled = annotations.boxes, upright | stored
    corners = _turned(boxes.corners, (steps & stored[:, None])[boxes.images], sizes[boxes.images])
    images = [replace(one, size=None) if done else one for one, done in zip(annotations.images, settled, strict=True)]
    return replace(annotations, images=images, boxes=boxes.moved_to(corners))


def _steps_to_upright(paths: Sequence[str], which: np.ndarray) -> np.ndarray:
    """(images, 3) bool, as in `_STEPS`, for the images that `which` marks."""
    steps = np.zeros((len(paths), 3), dtype=bool)
    for index in np.flatnonzero(which).tolist():
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(paths[index]) as image:
                steps[index] = _STEPS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1), 0)
        except (OSError, SyntaxError, ValueError):  # which is reported as such
            continue
    return steps


def _fit(annotations: Annotations, sizes: np.ndarray) -> np.ndarray:
    """(images,) whether every box lies within these sizes."""
    boxes = annotations.boxes
    sticks_out = (boxes.corners > np.tile(sizes[boxes.images], 2) * (1 + _EDGE_TOLERANCE)).any(1)
    return np.bincount(boxes.images[sticks_out], minlength=len(sizes)) == 0


def _turned(corners: np.ndarray, steps: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    points = corners.reshape(-1, 2, 2)  # (boxes, corner, axis)
    points = np.where(steps[:, :1, None], points[..., ::-1], points)
    return np.where(steps[:, None, 1:], sizes[:, None] - points[:, ::-1], points).reshape(-1, 4)
