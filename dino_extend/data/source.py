"""Reading one of the spec's data sources, with every check that needs no model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings, Level, counted
from dino_extend.core.memory import reading
from dino_extend.core.progress import working
from dino_extend.data.annotations import Annotations, BoxList, ImageRecord
from dino_extend.data.checks import ImageFiles, check_box_counts, check_images, check_sizes, clean_boxes
from dino_extend.data.ignore_regions import with_ignore_regions
from dino_extend.data.image_lists import select_listed
from dino_extend.data.images import ImageFolder, list_videos
from dino_extend.data.orientation import made_upright
from dino_extend.data.readers import read_annotation_file, read_label_folder
from dino_extend.data.readers.fiftyone import read_fiftyone
from dino_extend.data.video import cached_frames
from dino_extend.spec import DataSource

_FALLBACK_SIDE = 1000  # for an image that cannot be read, so that its boxes raise no further errors
_BROKEN_BOXES = ("bad_label", "bad_box", "box_outside")
_SKIPPABLE = ("missing_image", "unreadable_image", "size_mismatch", "bad_image_entry", *_BROKEN_BOXES)
_LEFT_OUT = "Left out, as dataset.skip_broken is set:"


@dataclass(frozen=True)
class Source:
    role: str  # train, replay, val or test
    spec: DataSource
    annotations: Annotations  # the valid boxes, in pixels, in the order of their images
    files: ImageFiles
    boxed_elsewhere: frozenset[int] = frozenset()  # categories with boxes before the spec's lists chose the images

    @property
    def boxed_categories(self) -> list[int]:
        """Those that its images were labelled for, as far as boxes tell. A split shares them with the whole."""
        return sorted(self.boxed_elsewhere.union(np.flatnonzero(self.annotations.box_counts).tolist()))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for sources that read the same labels of the same images."""
        return self.annotations.origin, self.spec.image_dir, (*self.spec.image_list,), (*self.spec.exclude_list,)

    @property
    def is_trained_on(self) -> bool:
        return self.role in ("train", "replay")


def load_source(
    role: str, spec: DataSource, findings: Findings, cache: Path | None = None, *, skip_broken: bool | None = None
) -> Source:
    """Raises only if nothing can be read. Other problems go to `findings`. A video's frames go to `cache`.

    `skip_broken` is the spec's key, and None where there is no spec to set it in.
    """
    found, name = Findings(), spec.json_file or spec.label_dir or spec.fiftyone or spec.image_dir
    with working(f"Reading {name}"), reading(name):
        folder = ImageFolder(spec.image_dir) if spec.image_dir else None
        check_box_counts(annotations := _read(role, spec, folder, found, cache))
        annotations = with_ignore_regions(annotations, found)
        boxed = frozenset[int]()
        if folder and (spec.image_list or spec.exclude_list):
            boxed = frozenset(np.flatnonzero(annotations.box_counts).tolist())
            annotations = select_listed(annotations, spec, folder, found)
            found.discard("several_subsets")  # the lists keep them apart
        if not annotations.images:
            found.error("no_images", f"{annotations.origin} has no images. Correct the path, or remove the source.")
        files = check_images(annotations, folder, found)
        if annotations.format in ("fiftyone", "label_studio"):
            annotations = _in_pixels(annotations, files.sizes)
        else:
            annotations = made_upright(annotations, files.paths, files.sizes, found)
        usable = ~check_sizes(annotations, files, found) & (files.signatures != 0)
        if skip_broken and usable.any():
            annotations, files = annotations.select_images(usable), files.select(usable)
        boxes, has_bad_label = clean_boxes(annotations, files.sizes, found)
        annotations = replace(annotations, boxes=boxes.select(np.argsort(boxes.images, kind="stable")))
    # With no image left a path is wrong, and with no box left the images would pass for negatives.
    lost_every_box = boxes.crowd.all() and any(error.kind in _BROKEN_BOXES for error in found.at("error"))
    _report(found, findings, skip_broken if usable.any() and not lost_every_box else None)
    emptied = has_bad_label & ~np.isin(np.arange(len(has_bad_label)), boxes.images[~boxes.crowd])
    if skip_broken and emptied.any() and not lost_every_box:
        names = [annotations.images[index].file_name for index in np.flatnonzero(emptied)]
        message = f"{annotations.origin}: {counted(len(names), 'image')} with no usable box, which would be background."
        findings.warn("no_usable_box", f"{_LEFT_OUT} {message}", names)
        annotations, files = annotations.select_images(~emptied), files.select(~emptied)
    return Source(role, spec, annotations, files, boxed)


def _report(found: Findings, findings: Findings, skip_broken: bool | None) -> None:
    for level in get_args(Level):
        for finding in found.at(level):
            if level != "error" or finding.kind not in _SKIPPABLE or skip_broken is None:
                findings.add(level, finding.kind, finding.message, finding.cases)
            elif skip_broken:
                findings.warn(finding.kind, f"{_LEFT_OUT} {finding.message}", finding.cases)
            else:
                message = f"{finding.message} To go on without them, set dataset.skip_broken to true."
                findings.error(finding.kind, message, finding.cases)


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
    needed = "json_file" if spec.format in ("coco", "label_studio") else "label_dir"
    takes_either = spec.format in ("labelme", "cvat", "csv") and spec.json_file
    if spec.format and not getattr(spec, needed) and not takes_either:
        raise DinoExtendError(f"The {role} source {folder.path} has format {spec.format}, which needs a {needed}.")
    if spec.json_file:
        return read_annotation_file(spec.json_file, folder, findings, spec.format)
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
    if unused := [str(video) for video, share in zip(videos, shares, strict=True) if not share]:
        message = f"{path}: left out {counted(len(unused), 'video')}, as there are more than video_frames ({limit})."
        findings.warn("unused_videos", f"{message} Raise it to take frames from each.", unused)
    frames: list[Path] = []
    for video, share in zip(videos, shares, strict=True):
        try:
            frames += cached_frames(video, share, cache) if share else []
        except DinoExtendError as error:
            if video == path:
                raise
            findings.warn("unreadable_video", f"{error} It is left out. To leave out all videos, set video_frames: 0.")
    return list(dict.fromkeys(map(str, frames)))
