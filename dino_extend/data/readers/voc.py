"""Pascal VOC: an XML file for each image."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Annotations
from dino_extend.data.images import ImageFolder
from dino_extend.data.readers import label_files
from dino_extend.data.readers.collector import Collector
from dino_extend.data.readers.label_files import YES, is_number, tag_of
from dino_extend.data.readers.shapes import Corners, around_points, around_rotated

_EXPECTED = "Each Pascal VOC <object> needs a <name> and a <bndbox> with xmin, ymin, xmax and ymax in pixels."


def read_voc(folder: Path, images: ImageFolder, findings: Findings) -> Annotations:
    labels = Collector(folder, "voc", _EXPECTED)
    for path, stem, fits in label_files.pair_with_images(folder, ".xml", images):
        labels.has_label_file(fits)
        with labels.catching():
            root = label_files.read_xml(path, label_files.MAX_LABEL_BYTES)
            if tag_of(root) != "annotation":
                raise DinoExtendError(f"{path} starts with <{root.tag}>, where Pascal VOC has <annotation>")
            size = label_files.stated_size(_text(root, "size", "width"), _text(root, "size", "height"))
            labels.add_image(label_files.only_image(stem, fits, _text(root, "filename")), size)
            for element in root.iterfind("{*}object"):
                name = _text(element, "name")
                with labels.catching(path, f'the outline of "{name}"'):
                    labels.add_box(name, *_box_of(path, element), crowd=_text(element, "difficult") in YES)
    labels.note_unused(images, findings)
    return labels.finish(findings)


def _text(element: Element, *tags: str) -> str:
    return element.findtext("/".join("{*}" + tag for tag in tags), "").strip()


def _box_of(path: Path, element: Element) -> tuple[Corners, str | None]:
    """Also the kind of note that it needs."""
    sides = [_text(element, "bndbox", side) for side in ("xmin", "ymin", "xmax", "ymax")]
    if all(map(is_number, sides)):
        return tuple(map(float, sides)), None
    if (polygon := element.find("{*}polygon")) is not None:  # <x1>, <y1>, <x2> and so on, or <pt> with <x> and <y>
        xs, ys = ([part.text for part in polygon.iter() if re.fullmatch(rf"{axis}\d*", tag_of(part))] for axis in "xy")
        return around_points(list(zip(xs, ys, strict=True))), "derived_boxes"
    if element.find("{*}robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = (float(_text(element, "robndbox", key)) for key in ("cx", "cy", "w", "h", "angle"))
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return around_rotated(corners, math.degrees(angle)), "rotated_boxes"
    raise DinoExtendError(f'{path}: the box of "{_text(element, "name")}" is {sides}, not four numbers')
