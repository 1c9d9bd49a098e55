"""The files that `inference` writes for each image, laid out as TAO lays them out."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from dino_extend.core.classes import name_key
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, printable, write_json, write_text
from dino_extend.data.images import IMAGE_SUFFIXES, list_images, open_image
from dino_extend.evaluation.drawing import draw_detections

FORMAT_VERSION = 1
IMAGES_FOLDER = "images_annotated"
LABELS_FOLDER = "labels"
DETECTIONS_FILE = "detections.json"


def find_images(inputs: Sequence[Path], output: Path) -> list[Path]:
    """Each image once, without the annotated ones that earlier runs left below an input folder."""
    found: dict[Path, Path] = {}
    skipped = 0
    for given in inputs:
        for path in list_images([given]):
            if IMAGES_FOLDER in path.relative_to(given).parts:
                skipped += 1
            else:
                found.setdefault(path.resolve(), path)
    if skipped:
        notice(f"Images in {IMAGES_FOLDER} folders are earlier output, so {skipped} are left out.")
    if not found:
        raise DinoExtendError(f"There are no images in {', '.join(map(str, inputs))}. Check the path.")
    annotated = (output / IMAGES_FOLDER).resolve()
    if inside := next((path for real, path in found.items() if real.is_relative_to(annotated)), None):
        raise DinoExtendError(f"{inside} is an input, and inputs are never overwritten. Choose another output folder.")
    return list(found.values())


def refuse_foreign_files(output: Path) -> None:
    """A data set's own `labels` folder must not be taken for earlier output, which has a status.json beside it."""
    if (output / "status.json").exists():
        return
    for path in (output / LABELS_FOLDER, output / IMAGES_FOLDER, output / DETECTIONS_FILE):
        if path.is_file() or any(path.glob("*")):
            raise DinoExtendError(
                f"{path} was not written by inference, and could be overwritten. Choose another output folder."
            )


def output_stems(paths: Sequence[Path]) -> list[str]:
    """A name for each image's files: its stem, below its own folders if another image has that stem."""
    uses = Counter(name_key(path.stem) for path in paths)
    namesakes = [path.parent for path in paths if uses[name_key(path.stem)] > 1]
    root = os.path.commonpath(namesakes) if namesakes else ""
    stems: dict[str, str] = {}  # keyed as a file system that ignores case would see them
    for path in paths:
        wanted = (path.parent.relative_to(root) / path.stem).as_posix() if uses[name_key(path.stem)] > 1 else path.stem
        stem, copies = wanted, 1
        while name_key(stem) in stems:
            copies += 1
            stem = f"{wanted}-{copies}"
        stems[name_key(stem)] = stem
    return list(stems.values())


def kitti_labels(detections: Detections, classes: Sequence[str]) -> str:
    """Spaces in a name become underscores, since readers split a line into 16 fields at every space."""
    lines = []
    for box, score, class_id in detections.entries():
        corners = " ".join(f"{value:.3f}" for value in box)
        lines.append(f"{'_'.join(classes[class_id].split())} 0.00 0 0.00 {corners} {'0.00 ' * 7}{score:.3f}\n")
    return "".join(lines)


@dataclass(frozen=True)
class Writer:
    folder: Path
    classes: list[str]
    colors: dict[int, str]
    outline_width: int

    def write(self, source: Path, stem: str, detections: Detections) -> dict[str, Any]:
        """Write an image's annotated copy and its labels, and return its entry for `write_index`."""
        suffix = source.suffix if source.suffix.lower() in IMAGE_SUFFIXES else ".png"
        copy, labels = f"{IMAGES_FOLDER}/{stem}{suffix}", f"{LABELS_FOLDER}/{stem}.txt"
        drawn = draw_detections(
            open_image(source), detections, self.classes, colors=self.colors, outline_width=self.outline_width
        )
        with atomic_write(self.folder / copy) as file:
            drawn.save(file, Image.registered_extensions()[suffix.lower()], quality=90)
        write_text(self.folder / labels, kitti_labels(detections, self.classes))
        return {
            "file": printable(source),
            "width": drawn.width,
            "height": drawn.height,
            "annotated": printable(copy),
            "labels": printable(labels),
            "detections": [
                {"class": self.classes[class_id], "row": class_id, "score": score, "box": box}
                for box, score, class_id in detections.entries()
            ],
        }

    def write_index(self, entries: list[dict[str, Any]], skipped: list[Path], threshold: float) -> None:
        heading = {"format_version": FORMAT_VERSION, "classes": self.classes, "threshold": threshold}
        contents = {**heading, "images": entries, "skipped": [printable(path) for path in skipped]}
        write_json(self.folder / DETECTIONS_FILE, contents, indent=None)
