"""Reading one of the spec's data sources, with every check that needs no model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations, BoxList, ImageRecord
from dino_extend.data.checks import ImageFiles, check_images, clean_boxes
from dino_extend.data.images import ImageFolder, list_videos
from dino_extend.data.readers import read_coco, read_label_folder
from dino_extend.data.readers.fiftyone import read_fiftyone
from dino_extend.data.video import cached_frames
from dino_extend.spec import DataSource

_FALLBACK_SIDE = 1000  # for an image that cannot be read, so that its boxes raise no further errors


@dataclass(frozen=True)
class Source:
    role: str  # train, replay, val or test
    spec: DataSource
    annotations: Annotations  # the valid boxes, in pixels, in the order of their images
    files: ImageFiles

    @property
    def is_trained_on(self) -> bool:
        return self.role in ("train", "replay")


def load_source(role: str, spec: DataSource, findings: Findings, cache: Path | None = None) -> Source:
    """Raises only if nothing can be read. Other problems go to `findings`. A video's frames go to `cache`."""
    folder = ImageFolder(spec.image_dir) if spec.image_dir else None
    annotations = _read(role, spec, folder, findings, cache)
    if not annotations.images:
        findings.error("no_images", f"{annotations.origin} has no images. Correct the path, or remove the source.")
    files = check_images(annotations, folder, findings)
    if spec.fiftyone:
        annotations = _in_pixels(annotations, files.sizes)
    boxes = clean_boxes(annotations, files.sizes, findings)
    boxes = boxes.select(np.argsort(boxes.images, kind="stable"))
    return Source(role, spec, replace(annotations, boxes=boxes), files)


def _in_pixels(annotations: Annotations, sizes: np.ndarray) -> Annotations:
    boxes = annotations.boxes
    scale = np.tile(np.where(sizes > 0, sizes, _FALLBACK_SIDE)[boxes.images], 2)
    return replace(annotations, boxes=boxes.moved_to(boxes.corners * scale))


def _read(
    role: str, spec: DataSource, folder: ImageFolder | None, findings: Findings, cache: Path | None
) -> Annotations:
    if spec.fiftyone or folder is None:
        return read_fiftyone(spec, findings, needs_labels=role != "replay")
    if spec.json_file and spec.label_dir:
        raise DinoExtendError(f"The {role} source {folder.path} has both json_file and label_dir. Keep one of them.")
    needed = "json_file" if spec.format == "coco" else "label_dir"
    if spec.format and not getattr(spec, needed):
        raise DinoExtendError(f"The {role} source {folder.path} has format {spec.format}, which needs a {needed}.")
    if spec.json_file:
        return read_coco(spec.json_file, findings)
    if spec.label_dir:
        return read_label_folder(spec.label_dir, folder, findings, spec.format, spec.class_names)
    if role != "replay":
        raise DinoExtendError(f"The {role} source {folder.path} has no labels. Set its json_file or label_dir.")
    names = [*folder.names, *(_video_frames(folder.path, spec.video_frames, cache, findings) if cache else [])]
    images = [ImageRecord(number, name) for number, name in enumerate(names, start=1)]
    return Annotations(folder.path, "none", [], images, BoxList().finish())


def _video_frames(path: Path, limit: int, cache: Path, findings: Findings) -> list[str]:
    """Whole paths. The videos have equal shares of `limit`, and copies of one video count once."""
    videos = list_videos(path) if limit else []
    shares = np.diff(np.linspace(0, limit, len(videos) + 1).round()).astype(int).tolist()
    frames: list[Path] = []
    for video, share in zip(videos, shares, strict=True):
        try:
            frames += cached_frames(video, share, cache) if share else []
        except DinoExtendError as error:
            if video == path:
                raise
            findings.warn("unreadable_video", f"{error} It is left out. To leave out all videos, set video_frames: 0.")
    return list(dict.fromkeys(map(str, frames)))
