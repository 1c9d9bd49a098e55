"""Draw detections on a picture."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache

from PIL import Image, ImageColor, ImageDraw, ImageFont

from dino_extend.classes import is_background
from dino_extend.evaluation.detections import Detections

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def row_color(row: int) -> str:
    """Hues a golden angle apart, so that neighbouring rows never look alike."""
    return f"hsl({(75 + row * 137.5) % 360:.0f}, 85%, 45%)"


def draw_detections(
    image: Image.Image,
    detections: Detections,
    classes: Sequence[str],
    *,
    colors: Mapping[int, str] | None = None,
    outline_width: int = 3,
) -> Image.Image:
    """A copy of `image` with each box, its class and its score. `colors` is by row, in any form that Pillow reads."""
    drawn = image.convert("RGB")
    pen, font = ImageDraw.Draw(drawn), label_font(max(11, max(drawn.size) // 48))
    entries = [
        (box, f"{classes[row]} {score:.2f}", (colors or {}).get(row) or row_color(row))
        for box, score, row in detections[::-1].entries()  # the best ends up on top
        if not is_background(classes[row])
    ]
    for box, _, color in entries:
        pen.rectangle(box, outline=color, width=outline_width)
    for box, label, color in entries:
        draw_label(pen, font, label, color, box, drawn.width)
    return drawn


def draw_label(pen: ImageDraw.ImageDraw, font: Font, label: str, color: str, box: list[float], limit: int) -> None:
    """Above the box's corner, or as near to it as the picture's edges allow."""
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
