"""The files that `inference` writes for each image, laid out as TAO lays them out, and for each video."""

import json
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from dino_extend.core.classes import name_key
from dino_extend.core.detections import Detections
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, printable, write_json, write_text
from dino_extend.data.images import is_video, list_media
from dino_extend.data.media import IMAGE_SUFFIXES
from dino_extend.data.video import Video, write_video
from dino_extend.evaluation.drawing import draw_detections
from dino_extend.evaluation.earlier_output import UNFINISHED_FILE, clear_earlier_output
from dino_extend.evaluation.prediction import Prediction

FORMAT_VERSION = 1
IMAGES_FOLDER = "images_annotated"
VIDEOS_FOLDER = "videos_annotated"
LABELS_FOLDER = "labels"
DETECTIONS_FILE = "detections.json"


def find_inputs(inputs: Sequence[Path], output: Path) -> list[Path]:
    """Each image and video once, without the annotated ones that earlier runs left below an input folder."""
    found: dict[Path, Path] = {}
    skipped: Counter[str] = Counter()
    for given in inputs:
        for path in list_media(given):
            if ours := {IMAGES_FOLDER, VIDEOS_FOLDER}.intersection(path.relative_to(given).parts):
                skipped[min(ours)] += 1
            else:
                found.setdefault(path.resolve(), path)
    for name, count in skipped.items():
        notice(f"Files in {name} folders are earlier output, so {count} are left out.")
    if not found:
        raise DinoExtendError(f"There are no images or videos in {', '.join(map(str, inputs))}. Check the path.")
    annotated = {(output / name).resolve() for name in (IMAGES_FOLDER, VIDEOS_FOLDER)}
    if inside := next((path for real, path in found.items() if annotated.intersection(real.parents)), None):
        raise DinoExtendError(f"{inside} is an input, and inputs are never overwritten. Choose another output folder.")
    return list(found.values())


def refuse_foreign_files(output: Path) -> None:
    """A data set's own `labels` folder must not be taken for earlier output, which has a status.json beside it."""
    if (output / "status.json").exists():
        return
    for path in (output / LABELS_FOLDER, output / IMAGES_FOLDER, output / VIDEOS_FOLDER, output / DETECTIONS_FILE):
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


def with_video_files(
    predictions: Iterable[Prediction], path: Path, rate: Fraction, **style: Any
) -> Generator[Prediction, None, None]:
    """Passes the frames on, while it writes them to `path`, annotated, and to a JSON lines file beside it."""
    with atomic_write(path.with_suffix(".jsonl")) as lines, write_video(path, rate) as add_frame:
        for found in predictions:
            time, (width, height) = round(found.time or 0, 6), found.size
            add_frame(draw_detections(found.image, found, found.classes, **style), time)
            heading = {"format_version": FORMAT_VERSION, "frame": found.frame, "time": time}
            entry = heading | {"width": width, "height": height, "detections": found.to_json()}
            lines.write(f"{json.dumps(entry)}\n".encode())
            yield found


@dataclass(frozen=True)
class VideoFiles:
    annotated: Path
    detections_file: Path  # JSON lines, one for each frame
    frames: int  # that were run
    counts: Counter[str]  # detections by class name, over all those frames
    damage: str | None = None  # what is wrong with the source, such as "cut short: ..."


class Writer:
    """An earlier run's files go just before the first write, so a run that fails at its start leaves them."""

    def __init__(self, folder: Path, inputs: Sequence[Path], classes: list[str], style: dict[str, Any]) -> None:
        self.folder, self.classes = folder, classes
        self.style = style  # for `draw_detections`
        self._names: dict[Path, tuple[str, str]] = {}  # by input: its annotated copy and its detections
        self._has_begun = False
        images, videos = [path for path in inputs if not is_video(path)], list(filter(is_video, inputs))
        for path, stem in zip(images, output_stems(images), strict=True):
            suffix = path.suffix if path.suffix.lower() in IMAGE_SUFFIXES else ".png"
            self._names[path] = f"{IMAGES_FOLDER}/{stem}{suffix}", f"{LABELS_FOLDER}/{stem}.txt"
        for path, stem in zip(videos, output_stems(videos), strict=True):
            self._names[path] = f"{VIDEOS_FOLDER}/{stem}.mp4", f"{VIDEOS_FOLDER}/{stem}.jsonl"

    def _begin(self) -> None:
        if not self._has_begun:
            planned = [name for names in self._names.values() for name in names]
            clear_earlier_output(self.folder / DETECTIONS_FILE, (IMAGES_FOLDER, LABELS_FOLDER, VIDEOS_FOLDER), planned)
            self._has_begun = True

    def write(self, source: Path, found: Prediction) -> dict[str, Any]:
        """Write an image's annotated copy and its labels, and return its entry for `write_index`."""
        self._begin()
        copy, labels = self._names[source]
        drawn = draw_detections(found.image, found, self.classes, **self.style)
        with atomic_write(self.folder / copy) as file:
            drawn.save(file, Image.registered_extensions()[Path(copy).suffix.lower()], quality=90)
        write_text(self.folder / labels, kitti_labels(found, self.classes))
        return {
            "file": printable(source),
            "width": drawn.width,
            "height": drawn.height,
            "annotated": printable(copy),
            "labels": printable(labels),
            "detections": found.to_json(),
        }

    def write_video(self, video: Video, predictions: Iterator[Prediction], rate: Fraction) -> VideoFiles:
        predictions = chain(list(islice(predictions, 1)), predictions)  # a mistake in the settings shows here
        self._begin()
        path, frames, counts = self.folder / self._names[video.path][0], 0, Counter[str]()
        with closing(with_video_files(predictions, path, rate, **self.style)) as written:
            for found in written:
                frames += 1
                counts.update(found.names)
        return VideoFiles(path, path.with_suffix(".jsonl"), frames, counts, video.damage)

    def write_index(
        self,
        settings: dict[str, Any],
        images: list[dict[str, Any]],
        videos: dict[Path, VideoFiles],
        skipped: list[Path],
    ) -> None:
        listed = [
            {
                "file": printable(source),
                "frames": files.frames,
                "damage": files.damage,
                "annotated": printable(files.annotated.relative_to(self.folder).as_posix()),
                "detections": printable(files.detections_file.relative_to(self.folder).as_posix()),
            }
            for source, files in videos.items()
        ]
        heading = {"format_version": FORMAT_VERSION, "classes": self.classes, **settings}
        contents = {**heading, "images": images, "videos": listed, "skipped": [printable(path) for path in skipped]}
        write_json(self.folder / DETECTIONS_FILE, contents, indent=None)
        (self.folder / UNFINISHED_FILE).unlink(missing_ok=True)
