"""Drawing detections on an image, and `preview`'s sheet of training samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageColor, ImageDraw, ImageFont
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import to_pil_image

from dino_extend.core.batch import Batch
from dino_extend.core.classes import is_background
from dino_extend.core.detections import Detections
from dino_extend.core.preprocessing import Preprocessing

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

TILE = 384
COLUMNS = 4
MARGIN = 8
LINE = 22  # the height of a caption or of the legend
DASH = 6
IGNORED_COLOR = "#d0d0d0"
SHADE = (128, 128, 128, 110)


def class_color(class_id: int) -> str:
    """Hues a golden angle apart, so that neighbouring class ids never look alike."""
    return f"hsl({(75 + class_id * 137.5) % 360:.0f}, 85%, 45%)"


def draw_detections(
    image: Image.Image,
    detections: Detections,
    classes: Sequence[str],
    *,
    colors: Mapping[int, str] | None = None,
    outline_width: int = 3,
) -> Image.Image:
    """A copy of `image` with each box, its class and its score. `colors` maps class ids to Pillow colours."""
    drawn = image.convert("RGB")
    pen, font = ImageDraw.Draw(drawn), label_font(max(11, max(drawn.size) // 48))
    entries = [
        (box, f"{classes[class_id]} {score:.2f}", (colors or {}).get(class_id) or class_color(class_id))
        for box, score, class_id in detections[::-1].entries()  # the best ends up on top
        if not is_background(classes[class_id])
    ]
    for box, _, color in entries:
        pen.rectangle(box, outline=color, width=outline_width)
    for box, label, color in entries:
        draw_label(pen, font, label, color, box, drawn.width)
    return drawn


def draw_label(pen: ImageDraw.ImageDraw, font: Font, label: str, color: str, box: list[float], limit: int) -> None:
    """Above the box's corner, or as near to it as the image's edges allow."""
    *_, width, height = pen.textbbox((0, 0), label, font)
    left, top = max(0, min(box[0], limit - width - 4)), max(0, box[1] - height - 3)
    pen.rectangle((left, top, left + width + 4, top + height + 3), fill=color)
    red, green, blue, *_ = ImageColor.getrgb(color)
    is_light = 0.3 * red + 0.6 * green + 0.1 * blue > 130
    pen.text((left + 2, top), label, "black" if is_light else "white", font)


@cache
def label_font(size: int) -> Font:
    """A system font if there is one, since Pillow's own has few letters beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


class Kind(StrEnum):
    """In the order of drawing. The values are the legend's text and the keys of `PreviewResult.boxes`."""

    CROWD = "ignored: crowd"
    UNCERTAIN = "ignored: model in doubt"
    MODEL_LABELLED = "model-labelled"
    REAL = "from the annotations"


class Mark(NamedTuple):
    kind: Kind
    box: list[float]  # left, top, right, bottom in 0..1
    class_id: int
    score: float


class ShownSample(NamedTuple):
    image: Image.Image
    marks: list[Mark]
    path: Path


def unpack(batch: Batch, preprocessing: Preprocessing) -> Iterator[ShownSample]:
    """Undoes the padding and the normalisation."""
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    for index, path in enumerate(batch.paths):
        pixels = ((batch.images[index] * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)
        if batch.padding_mask is not None:
            inside = ~batch.padding_mask[index]
            pixels = pixels[:, : int(inside[:, 0].sum()), : int(inside[0].sum())]
        yield ShownSample(to_pil_image(pixels), list(_marks(batch, index)), Path(path))


def draw_sheet(samples: Sequence[ShownSample], classes: Sequence[str]) -> Image.Image:
    tiles = [_tile(sample, classes) for sample in samples]
    columns = min(COLUMNS, max(2, len(tiles)))  # the legend needs the width of two
    step_x, step_y = TILE + MARGIN, max(tile.height for tile in tiles) + LINE + MARGIN
    top = LINE + 2 * MARGIN
    sheet = Image.new("RGB", (MARGIN + columns * step_x, top + math.ceil(len(tiles) / columns) * step_y), "white")
    pen = ImageDraw.Draw(sheet, "RGBA")
    _draw_legend(pen)
    for number, (sample, tile) in enumerate(zip(samples, tiles, strict=True)):
        x, y = MARGIN + number % columns * step_x, top + number // columns * step_y
        sheet.paste(tile, (x, y))
        pen.text((x, y + tile.height + 3), _caption(sample), "black", label_font(12))
    return sheet


def _marks(batch: Batch, index: int) -> Iterator[Mark]:
    groups = (
        (batch.targets.ignored, Kind.CROWD, Kind.UNCERTAIN),
        (batch.targets.objects, Kind.REAL, Kind.MODEL_LABELLED),
    )
    for padded, if_ground_truth, if_pseudo in groups:
        corners = box_convert(padded.boxes[index], "cxcywh", "xyxy")
        columns = (corners, padded.class_ids[index], padded.scores[index], padded.is_pseudo[index])
        present = (column[padded.present[index]].tolist() for column in columns)
        for box, class_id, score, is_pseudo in zip(*present, strict=True):
            yield Mark(if_pseudo if is_pseudo else if_ground_truth, box, class_id, score)


def _tile(sample: ShownSample, classes: Sequence[str]) -> Image.Image:
    scale = TILE / max(sample.image.size)
    width, height = (max(1, round(side * scale)) for side in sample.image.size)
    tile = sample.image.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(tile, "RGBA")
    marks = sorted(sample.marks, key=lambda mark: list(Kind).index(mark.kind))
    boxes = [[side * size for side, size in zip(mark.box, tile.size * 2, strict=True)] for mark in marks]
    for mark, box in zip(marks, boxes, strict=True):
        _draw_box(pen, mark.kind, box, class_color(mark.class_id))
    for mark, box in zip(marks, boxes, strict=True):
        if mark.kind in (Kind.REAL, Kind.MODEL_LABELLED):
            label = classes[mark.class_id] + ("" if mark.kind is Kind.REAL else f" {mark.score:.2f}")
            draw_label(pen, label_font(10), label, class_color(mark.class_id), box, width)
    return tile


def _draw_box(pen: ImageDraw.ImageDraw, kind: Kind, box: Sequence[float], color: str) -> None:
    """The teacher's boxes are dashed, and ignore regions are shaded grey."""
    line_width = 2
    if kind in (Kind.CROWD, Kind.UNCERTAIN):
        pen.rectangle(box, fill=SHADE)
        color, line_width = IGNORED_COLOR, 1
    if kind in (Kind.REAL, Kind.CROWD):
        pen.rectangle(box, outline=color, width=line_width)
        return
    left, top, right, bottom = map(round, box)
    for x in range(left, right, 2 * DASH):
        for y in (top, bottom):
            pen.line((x, y, min(x + DASH, right), y), color, line_width)
    for y in range(top, bottom, 2 * DASH):
        for x in (left, right):
            pen.line((x, y, x, min(y + DASH, bottom)), color, line_width)


def _draw_legend(pen: ImageDraw.ImageDraw) -> None:
    x, font = MARGIN, label_font(13)
    for kind in reversed(Kind):
        pen.rectangle((x, MARGIN, x + 36, MARGIN + LINE), fill="#303030")
        _draw_box(pen, kind, (x + 3, MARGIN + 3, x + 33, MARGIN + LINE - 3), class_color(1))
        pen.text((x + 42, MARGIN + 3), kind, "black", font)
        x += 56 + round(pen.textlength(kind, font))


def _caption(sample: ShownSample) -> str:
    name = sample.path.name.encode(errors="replace").decode()
    return f"{name if len(name) <= 32 else f'{name[:29]}...'}   {sample.image.width} x {sample.image.height}"
