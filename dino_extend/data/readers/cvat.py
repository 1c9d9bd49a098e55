"""CVAT's own XML, "for images" and "for video": one file for a whole task or project."""

import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.media import VIDEO
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import YES, only_image, read_xml, stated_size, tag_of, unknown_format
from dino_extend.data.readers.shapes import Corners, around_ellipse, around_points, around_rotated

_EXPECTED = "Each CVAT <box> needs a label, and xtl, ytl, xbr and ybr in pixels."
_CROWD = ("iscrowd", "is_crowd", "IsGroupOf", "difficult")


def is_cvat(root: Element) -> bool:
    return root.tag == "annotations" and any(root.find(tag) is not None for tag in ("image", "track", "meta"))


def read_cvat(origin: Path, paths: Sequence[Path], images: ImageFolder, findings: Findings) -> Annotations:
    labels = Collector(origin, "cvat", _EXPECTED)
    for path in paths:
        root = read_xml(path)
        if tag_of(root) == "annotation":
            raise DinoExtendError(f"{path} is Pascal VOC, and not CVAT's XML. Set label_dir to its folder.")
        if not is_cvat(root):
            raise unknown_format(path)
        entries = root.findall("image") or list(_frames(path, root, images))
        subsets = {subset for entry in entries if (subset := entry.get("subset"))}
        for entry in entries:
            with labels.catching(path, entry.attrib):
                subset = entry.get("subset")
                name = f"{subset}/{entry.attrib['name']}" if subset and len(subsets) > 1 else entry.attrib["name"]
                if not images.find(name):  # a video's frames have no suffix
                    name = only_image(name, images.with_stem(name))
                labels.add_image(name, stated_size(entry.get("width"), entry.get("height")), subset)
                for shape in entry:
                    with labels.catching(f"{path}, {name}", f"<{shape.tag}> {shape.attrib}"):
                        _read_shape(shape, labels)
    return labels.finish(findings)


def _frames(path: Path, root: Element, images: ImageFolder) -> Iterator[Element]:
    """A video's tracks as an <image> for each frame. The export has every frame's shape, already interpolated."""
    if len({track.get("task_id") for track in root.iterfind("track")}) > 1 or len(root.findall("meta//task")) > 1:
        raise DinoExtendError(f'{path} covers several videos. Export it from CVAT as "CVAT for images".')
    shapes: dict[str, list[Element]] = defaultdict(list)
    labelled = _labelled_frames(root)
    for name in images.names:
        if (frame_name := re.fullmatch(r"frame_(\d{6,})", Path(name).stem)) and int(frame_name[1]) in labelled:
            shapes[frame_name[0]] = []
    if not shapes and (videos := [name for name, kind in images.media.others.items() if kind == VIDEO]):
        raise _needs_frames(path, images.path / videos[0])
    for track in root.iterfind("track"):
        for shape in track:
            if shape.tag != "track" and shape.get("outside") not in YES:  # a skeleton's points are tracks within it
                shape.set("label", track.get("label", ""))
                shapes[f"frame_{shape.get('frame', ''):0>6}"].append(shape)
    size = {side: root.findtext(f".//original_size/{side}", "") for side in ("width", "height")}
    for name in sorted(shapes):
        frame = Element("image", size, name=name)
        frame.extend(shapes[name])
        yield frame


def _needs_frames(path: Path, video: Path) -> DinoExtendError:
    frames = str(video.parent).replace("%", "%%") + "/frame_%06d.png"
    command = ["ffmpeg", "-n", "-i", str(video), "-fps_mode", "passthrough", "-start_number", "0", frames]
    return DinoExtendError(
        f'{path} labels the frames of a video. Export it from CVAT with "Save images", or extract the frames as '
        f"frame_000000.png and so on:\n    {shlex.join(command)}"
    )


def _labelled_frames(root: Element) -> range:
    """A task or a job may be part of a video, or every nth frame. Its other frames must not pass for empty."""

    def stated(tag: str, default: int) -> int:
        number = re.search(r"\d{1,12}", root.findtext(f"meta//{tag}", ""))
        return int(number[0]) if number else default

    return range(stated("start_frame", 0), stated("stop_frame", sys.maxsize) + 1, stated("frame_filter", 1) or 1)


def _read_shape(shape: Element, labels: Collector) -> None:
    if shape.tag == "tag":  # of the whole image
        return
    if (corners := _corners(shape)) is None:
        labels.note("other_shapes")
        return
    marks = {mark.get("name") for mark in shape.iterfind("attribute") if mark.text in YES}
    keys = {"crowd": not marks.isdisjoint(_CROWD), "model_labelled": "model_labelled" in marks}
    if shape.tag == "box":
        note = "rotated_boxes" if float(shape.get("rotation") or 0) else None
        labels.add_box(shape.get("label"), corners, note, **keys)
    else:
        group = shape.get("group_id") if shape.get("group_id") != "0" and not any(keys.values()) else None
        labels.add_box(shape.get("label"), corners, "derived_boxes", group, **keys)


def _corners(shape: Element) -> Corners | None:
    def numbers(*names: str) -> Corners:
        return tuple(float(shape.attrib[name]) for name in names)

    degrees = float(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            corners = numbers("xtl", "ytl", "xbr", "ybr")
            return around_rotated(corners, degrees) if degrees else corners
        case "polygon":
            return around_points([point.split(",") for point in shape.attrib["points"].strip("; ").split(";")])
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return around_ellipse(x, y, radius_x, radius_y, degrees)
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "cuboid":
            names = (f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy")
            return around_points(numbers(*names))
    return None
