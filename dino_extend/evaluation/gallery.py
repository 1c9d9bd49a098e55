"""Before-and-after pictures for the report."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.drawing import draw_detections
from dino_extend.evaluation.outcomes import Difference
from dino_extend.evaluation.paths import printable
from dino_extend.messages import warn

PAIRS = 3
PICTURE_SIZE = (640, 480)


@dataclass(frozen=True)
class Pair:
    file_name: str
    objects: str
    before: str  # data URLs
    after: str


def count_objects(differences: Sequence[Difference], classes: Sequence[str]) -> dict[str, int]:
    """By class name, most first."""
    return dict(Counter(classes[row] for difference in differences for row in difference.rows).most_common())


def picture_pairs(comparison: Comparison, differences: Sequence[Difference]) -> list[Pair]:
    """The pictures that hold the largest share of a class, so that a common class does not hide a rare one."""
    weights = np.zeros(len(comparison.classes))
    for change in comparison.changes:
        weights[change.row] = 1 / max(1, change.agreement.confident if change.agreement else change.after.boxes)
    pairs = []
    for difference in sorted(differences, key=lambda entry: -weights[entry.rows].sum())[:PAIRS]:
        try:
            pairs.append(draw_pair(comparison.images, comparison.classes, difference))
        except DinoExtendError as error:  # a picture that has gone must not cost a training run its report
            warn(f"The report leaves out a picture. {error}")
    return pairs


def draw_pair(images: ImageSet, classes: Sequence[str], difference: Difference) -> Pair:
    path = images.path(difference.picture)
    original = open_image(path)
    picture = ImageOps.contain(original, PICTURE_SIZE)
    scale = picture.width / original.width
    picture = _spotlight(picture, difference.boxes * scale)
    counts = count_objects([difference], classes)
    return Pair(
        printable(path.name),
        ", ".join(f"{name} ({count})" for name, count in counts.items()),
        _data_url(picture, difference.before, scale, classes),
        _data_url(picture, difference.after, scale, classes),
    )


def _spotlight(picture: Image.Image, boxes: np.ndarray) -> Image.Image:
    """Dim all but `boxes`."""
    brightness = Image.new("L", picture.size, 140)
    pen = ImageDraw.Draw(brightness)
    for box in boxes.tolist():
        pen.rectangle(box, fill=255)
    return Image.composite(picture, Image.new("RGB", picture.size), brightness)


def _data_url(picture: Image.Image, found: Detections, scale: float, classes: Sequence[str]) -> str:
    jpeg = io.BytesIO()
    draw_detections(picture, replace(found, boxes=found.boxes * scale), classes).save(jpeg, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
