"""Checks that images exist, are readable and have the annotated size, and that boxes are valid."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, Level, counted
from dino_extend.data.annotations import Annotations, Boxes, ImageRecord
from dino_extend.data.images import ImageFolder, UnreadableImageError, probe_image

_IMAGE_FAULTS: dict[str, tuple[Level, str]] = {
    "missing_image": ("error", "{count} not found in {folder}. Correct image_dir, or add the files."),
    "ambiguous_image": ("error", "{count} cannot be told from another in {folder}. Name each by its path there."),
    "unreadable_image": ("error", "{count} cannot be read."),
    "repeated_image": ("warning", "{count} listed again, each time with its own boxes. Merge the entries."),
}
_FIFTYONE_FAULTS: dict[str, tuple[Level, str]] = _IMAGE_FAULTS | {  # it has whole paths
    "missing_image": ("error", "{count} not found. If they have moved, set image_dir to their new folder."),
}

_SIZE_FAULT = (
    "the annotations state, so the boxes may be misplaced. "
    "Use the images that were labelled, or correct the sizes and boxes."
)
_SIZE_ADVICE = {  # for boxes in fractions, which resizing an image does not move
    "fiftyone": "the metadata states. Boxes are taken as fractions of the upright image: "
    "check them in the App, and run `dataset.compute_metadata(overwrite=True)`.",
    "label_studio": "the tasks state. Boxes are taken as fractions of the upright image: check them with `preview`.",
}
_SWAPPED = " (if its boxes were drawn on the image as it is shown after EXIF rotation, swap the stated sides)"

MAX_BOXES_PER_IMAGE = 10_000  # matching takes time and memory for each pair of a box and a detection
_EDGE_TOLERANCE = 0.05  # of the image's side
_MIN_FLIPPED = 5  # fewer boxes than this say nothing of a convention
_MIN_BOX_SIDE = 0.01  # pixels; less than this could become nothing in float32

_BOX_FAULTS: dict[str, tuple[Level, str]] = {
    "bad_box": ("error", "{} not finite, or with a negative size and outside the image. Correct or remove them."),
    "box_outside": ("error", "{} wholly outside the image. Correct or remove them."),
    "empty_box": ("note", "dropped {} with no area."),
    "box_far_outside": ("warning", "clipped {} lying mostly outside the image. Check the coordinates."),
    "box_clipped": ("note", "clipped {} to the image's edge."),
    "flipped_box": ("note", "swapped the corners of {} dragged backwards."),
}


@dataclass(frozen=True)
class ImageFiles:
    paths: list[str]
    sizes: np.ndarray  # (images, 2) upright width and height; as stated, else zeros, where the file is unreadable
    signatures: np.ndarray  # (images,) equal for equal files; 0 where the file is unreadable

    def select(self, kept: np.ndarray) -> "ImageFiles":
        """`kept` is (images,) bool."""
        return ImageFiles(list(compress(self.paths, kept)), self.sizes[kept], self.signatures[kept])


def check_images(annotations: Annotations, folder: ImageFolder | None, findings: Findings) -> ImageFiles:
    """With no folder, the file names are whole paths."""
    cases: dict[str, list[str]] = defaultdict(list)
    first_names: dict[str, str] = {}
    paths, sizes, signatures = [], [], []
    for image in annotations.images:
        path = _locate(image, folder, first_names, cases)
        size, signature = _probe(path, cases) if path else (None, 0)
        paths.append(path or image.file_name)
        sizes.append(size or _stated_size(image))
        signatures.append(signature)
    for kind, (level, text) in (_FIFTYONE_FAULTS if annotations.format == "fiftyone" else _IMAGE_FAULTS).items():
        if cases[kind]:
            message = text.format(count=counted(len(cases[kind]), "image"), folder=folder and folder.path)
            findings.add(level, kind, f"{annotations.origin}: {message}", cases[kind])
    return ImageFiles(paths, np.array(sizes, dtype=np.int64).reshape(-1, 2), np.array(signatures, dtype=np.int64))


def check_sizes(annotations: Annotations, files: ImageFiles, findings: Findings) -> np.ndarray:
    """(images,) whether the boxes may be misplaced, as the image does not have its stated size."""
    wrong, cases = np.zeros(len(files.paths), dtype=bool), []
    for index, (image, size) in enumerate(zip(annotations.images, map(tuple, files.sizes.tolist()), strict=True)):
        if image.size and image.size != size and files.signatures[index]:
            case = "{} is {} x {}, not {} x {}".format(image.file_name, *size, *image.size)
            cases.append(case + _SWAPPED * (image.size == size[::-1]))
            wrong[index] = True
    advice = _SIZE_ADVICE.get(annotations.format)
    if cases:
        message = f"{annotations.origin}: {counted(len(cases), 'image')} with another size than "
        findings.add("warning" if advice else "error", "size_mismatch", message + (advice or _SIZE_FAULT), cases)
    return wrong & (advice is None)


def _stated_size(image: ImageRecord) -> tuple[int, int]:
    return image.size if image.size and all(0 < side < 2**31 for side in image.size) else (0, 0)


def _locate(
    image: ImageRecord, folder: ImageFolder | None, first_names: dict[str, str], cases: dict[str, list[str]]
) -> str | None:
    name = image.file_name
    fits = folder.find(name) if folder else list(filter(os.path.isfile, [name]))
    if not fits:
        cases["missing_image"].append(name)
        return None
    if len(fits) > 1:
        cases["ambiguous_image"].append(f"{name} could be {' or '.join(fits[:3])}")
        return None
    path = os.path.normpath(fits[0])
    if path not in first_names:
        first_names[path] = name
    elif first_names[path] == name:
        cases["repeated_image"].append(name)
    else:
        cases["ambiguous_image"].append(f"{first_names[path]} and {name} both lead to {path}")
    return fits[0]


def _probe(path: str, cases: dict[str, list[str]]) -> tuple[tuple[int, int] | None, int]:
    try:
        return probe_image(path)
    except UnreadableImageError as error:
        cases["unreadable_image"].append(str(error))
        return None, 0


def check_box_counts(annotations: Annotations) -> None:
    counts = np.bincount(annotations.boxes.images, minlength=1)
    if counts.max() > MAX_BOXES_PER_IMAGE:
        raise too_many_boxes(f"{annotations.origin}: {annotations.images[counts.argmax()].file_name}", counts.max())


def too_many_boxes(image: str, count: int) -> DinoExtendError:
    return DinoExtendError(
        f"{image} has {count:,} boxes, over the limit of {MAX_BOXES_PER_IMAGE:,} in one image. "
        "Cut the image into tiles, or remove any repeated boxes."
    )


def clean_boxes(annotations: Annotations, sizes: np.ndarray, findings: Findings) -> tuple[Boxes, np.ndarray]:
    """The usable boxes, and (images,) whether an image has a label that is an error.

    `sizes` is (images, 2) width and height, with zeros where they are unknown.
    """
    boxes = annotations.boxes
    limits = np.tile(sizes[boxes.images], 2).astype(np.float64)
    if annotations.format == "yolo":
        boxes = boxes.moved_to(boxes.corners * np.where(limits > 0, limits, 1))
    limits[limits == 0] = np.inf
    with np.errstate(invalid="ignore", over="ignore"):
        ordered = np.sort(boxes.corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
        clipped = ordered.clip(0, limits)
        faults = _faults(ordered, clipped, (ordered != boxes.corners).any(1))
        convention = _wrong_convention(annotations.format, boxes, limits)
    kept = ~(faults["bad_box"] | faults["box_outside"] | faults["empty_box"])
    if convention:
        findings.error("box_convention", f"{annotations.origin}: {convention}", _describe(annotations, boxes, kept))
    for kind, (level, text) in _BOX_FAULTS.items():
        if faults[kind].any() and not convention:  # otherwise they would only be symptoms
            message = f"{annotations.origin}: {text.format(counted(faults[kind].sum(), 'box'))}"
            findings.add(level, kind, message, _describe(annotations, boxes, faults[kind]))
    if by_model := (boxes.model_labelled & ~boxes.crowd & kept).sum():
        message = f"has {counted(by_model, 'model-labelled box')}. Unless corrected, they are no ground truth for AP."
        findings.note("model_labelled", f"{annotations.origin} {message}")
    has_bad_label = np.array([image.has_bad_label for image in annotations.images], dtype=bool)
    has_bad_label[boxes.images[faults["bad_box"] | faults["box_outside"]]] = True
    return boxes.moved_to(clipped).select(kept), has_bad_label


def _faults(corners: np.ndarray, clipped: np.ndarray, flipped: np.ndarray) -> dict[str, np.ndarray]:
    """Which boxes have each fault. A box has at most one."""
    sides, visible = corners[:, 2:] - corners[:, :2], clipped[:, 2:] - clipped[:, :2]
    mostly_outside = visible.prod(1) < sides.prod(1) / 2
    tests = {
        "bad_box": ~np.isfinite(sides).all(1) | (flipped & mostly_outside),  # no drag gives that
        "empty_box": (sides < _MIN_BOX_SIDE).any(1),
        "box_outside": (visible < _MIN_BOX_SIDE).any(1),
        "box_far_outside": mostly_outside,
        "flipped_box": flipped,
        "box_clipped": (abs(clipped - corners) > 0.5).any(1),  # less is only rounding
    }
    first = np.select(list(tests.values()), range(len(tests)), default=-1)
    return {kind: first == index for index, kind in enumerate(tests)}


def _wrong_convention(format: str, boxes: Boxes, limits: np.ndarray) -> str | None:
    if format == "yolo" or not len(boxes):
        return None
    written = _as_written(format, boxes.corners)
    if (abs(written) < 1.1).all() and (written % 1 != 0).any():
        return "the boxes look like fractions of the image, not pixels. Multiply them by its width and height."
    if format == "coco" and _look_like_corners(written, boxes, limits):
        return (
            "the boxes look like corners (left, top, right, bottom), but COCO's are left, top, width, height. "
            "Subtract the first two numbers from the last two."
        )
    if format in ("voc", "kitti", "csv") and _look_like_widths(written, limits):
        return (
            "the boxes look like left, top, width, height, but this format's are corners. "
            "Add the first two numbers to the last two."
        )
    return None


def _look_like_corners(written: np.ndarray, boxes: Boxes, limits: np.ndarray) -> bool:
    """They make sense as corners, and either the images' edges or their own areas speak against widths."""
    margin = limits * (1 + _EDGE_TOLERANCE)
    sides = written[:, 2:] - written[:, :2]
    fit_as_corners = (sides >= 0).all(1) & (written <= margin).all(1)
    stick_out = (boxes.corners > margin).any(1)
    area_of_corners = np.isclose(boxes.areas, sides.prod(1), rtol=1e-3)
    area_of_widths = np.isclose(boxes.areas, written[:, 2:].prod(1), rtol=1e-3)
    return fit_as_corners.mean() > 0.95 and (
        stick_out.mean() > 0.05 or (area_of_corners & ~area_of_widths).mean() > 0.5
    )


def _look_like_widths(corners: np.ndarray, limits: np.ndarray) -> bool:
    """Many would have been dragged backwards, and nearly all make sense with widths."""
    flipped = (corners[:, 2:] < corners[:, :2]).any(1)
    fit = (corners[:, :2] + corners[:, 2:] <= limits[:, 2:] * (1 + _EDGE_TOLERANCE)).all(1)
    return flipped.sum() >= _MIN_FLIPPED and flipped.mean() > 0.25 and fit.mean() > 0.95


def _as_written(format: str, corners: np.ndarray) -> np.ndarray:
    return np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], -1) if format == "coco" else corners


def _describe(annotations: Annotations, boxes: Boxes, which: np.ndarray) -> Iterator[str]:
    for index in np.flatnonzero(which):
        with np.errstate(invalid="ignore"):
            numbers = ", ".join(f"{value:g}" for value in _as_written(annotations.format, boxes.corners[index]))
        image, category = annotations.images[boxes.images[index]], annotations.categories[boxes.categories[index]]
        yield f"{image.file_name}: {category.name} [{numbers}]"
