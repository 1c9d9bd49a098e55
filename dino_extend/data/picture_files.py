"""Checking that every picture is there, can be read, and has the size that its annotations assume."""

import os
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dino_extend.data.annotations import Annotations, Picture
from dino_extend.data.findings import Findings, Level, counted
from dino_extend.data.folder import PictureFolder
from dino_extend.data.images import probe_image
from dino_extend.errors import DinoExtendError

_FAULTS: dict[str, tuple[Level, str]] = {
    "missing_image": ("error", "{count} not found in {folder}. Correct image_dir, or add the files."),
    "ambiguous_image": ("error", "{count} cannot be told from another in {folder}. Name each by its path there."),
    "unreadable_image": ("error", "{count} cannot be read."),
    "size_mismatch": (
        "error",
        "{count} with another size than the annotations state, so the boxes may be misplaced. "
        "Use the pictures that were labelled, or correct the sizes and boxes.",
    ),
    "repeated_image": ("warning", "{count} listed again, each time with its own boxes. Merge the entries."),
}
# FiftyOne has whole paths, and boxes in fractions, which resizing a picture does not move.
_FIFTYONE_FAULTS: dict[str, tuple[Level, str]] = _FAULTS | {
    "missing_image": ("error", "{count} not found. If they have moved, set image_dir to their new folder."),
    "size_mismatch": (
        "warning",
        "{count} with another size than the metadata states. Boxes are taken as fractions of the upright picture: "
        "check them in the App, and run `dataset.compute_metadata(overwrite=True)`.",
    ),
}


@dataclass(frozen=True)
class PictureFiles:
    paths: list[str]
    sizes: np.ndarray  # (pictures, 2) upright width and height; as stated, else zeros, where the file is unreadable
    signatures: np.ndarray  # (pictures,) equal for equal files; 0 where the file is unreadable


def check_pictures(annotations: Annotations, folder: PictureFolder | None, findings: Findings) -> PictureFiles:
    """With no folder, the file names are whole paths."""
    cases: dict[str, list[str]] = defaultdict(list)
    first_names: dict[str, str] = {}
    paths, sizes, signatures = [], [], []
    for picture in annotations.pictures:
        path = _locate(picture, folder, first_names, cases)
        size, signature = _probe(picture, path, cases) if path else (None, 0)
        paths.append(path or picture.file_name)
        sizes.append(size or _stated_size(picture))
        signatures.append(signature)
    for kind, (level, text) in (_FIFTYONE_FAULTS if annotations.format == "fiftyone" else _FAULTS).items():
        if cases[kind]:
            message = text.format(count=counted(len(cases[kind]), "picture"), folder=folder and folder.path)
            findings.add(level, kind, f"{annotations.origin}: {message}", cases[kind])
    return PictureFiles(paths, np.array(sizes, dtype=np.int64).reshape(-1, 2), np.array(signatures, dtype=np.int64))


def _stated_size(picture: Picture) -> tuple[int, int]:
    return picture.size if picture.size and all(0 < side < 2**31 for side in picture.size) else (0, 0)


def _locate(
    picture: Picture, folder: PictureFolder | None, first_names: dict[str, str], cases: dict[str, list[str]]
) -> str | None:
    name = picture.file_name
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


def _probe(picture: Picture, path: str, cases: dict[str, list[str]]) -> tuple[tuple[int, int] | None, int]:
    try:
        size, signature = probe_image(path)
    except DinoExtendError as error:
        cases["unreadable_image"].append(str(error))
        return None, 0
    if picture.size and picture.size != size:
        case = "{} is {} x {}, not {} x {}".format(picture.file_name, *size, *picture.size)
        turned = picture.size == size[::-1]
        cases["size_mismatch"].append(case + " (sizes and boxes count after EXIF rotation)" * turned)
    return size, signature
