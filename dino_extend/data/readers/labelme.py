"""labelme, and the tools that copy its format: a JSON file for each image."""

import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import YES, only_image, read_json, stated_size
from dino_extend.data.readers.shapes import around_ellipse, around_points

_EXPECTED = 'Each of labelme\'s "shapes" needs a "label", and "points" in pixels.'
_WITHOUT_EXTENT = ("point", "points", "line", "linestrip")


def is_labelme(contents: Any) -> bool:
    return isinstance(contents, dict) and isinstance(contents.get("shapes"), list) and "images" not in contents


def label_stem(path: Path, origin: Path) -> str:
    return (path.relative_to(origin) if origin in path.parents else path).with_suffix("").as_posix()


def embedded_images_advice(labels: Path, image_dir: Path) -> str:
    command = shlex.join([sys.executable, "-m", "dino_extend.data.embedded_images", str(labels), str(image_dir)])
    return f"{labels} has labelme files whose image is only in their imageData. Write those out with `{command}`."


def read_labelme(origin: Path, paths: Sequence[Path], images: ImageFolder, findings: Findings) -> Annotations:
    labels = Collector(origin, "labelme", _EXPECTED)
    embedded = []
    for path in paths:
        stem = label_stem(path, origin)
        fits = images.with_stem(stem)
        labels.has_label_file(fits)
        with labels.catching():
            contents = read_json(path)
            if not is_labelme(contents):
                if fits:  # otherwise it is no image's label file
                    raise DinoExtendError(f'{path} has no "shapes"')
                continue
            size = stated_size(contents.get("imageWidth"), contents.get("imageHeight"))
            name = only_image(stem, fits, str(contents.get("imagePath") or ""))
            if not fits and contents.get("imageData") and not images.find(name):
                embedded.append(str(path))
                continue
            labels.add_image(name, size)
            for shape in contents["shapes"]:
                with labels.catching(path, shape):
                    _read_shape(shape, labels)
    if embedded:
        message = embedded_images_advice(origin, images.path)
        if not labels.images:
            raise DinoExtendError(message)
        findings.error("missing_image", message, embedded)
    labels.note_unused(images, findings)
    return labels.finish(findings)


def _read_shape(shape: dict[str, Any], labels: Collector) -> None:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind in _WITHOUT_EXTENT:
        labels.note("other_shapes")
        return
    corners = around_points(points)  # a rectangle's two points are in the order of the drag
    if kind == "circle":
        (x, y), on_the_rim = points
        corners = around_ellipse(x, y, *[math.dist((x, y), on_the_rim)] * 2)
    if kind == "rectangle":
        labels.add_box(shape["label"], corners, crowd=shape.get("difficult") in YES)
    else:
        labels.add_box(shape["label"], corners, "derived_boxes", shape.get("group_id"))
