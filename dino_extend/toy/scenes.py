"""Generated images of coloured shapes, with COCO annotations, and the demo's before-and-after sheet."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from dino_extend.core.coco import CocoWriter
from dino_extend.core.files import atomic_write
from dino_extend.data.images import open_image
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.drawing import draw_detections

SHAPES = ("circle", "square", "triangle")
SCENE_SIDE = 256
SHAPE_SIDES = (52, 96)
PLACES_TRIED = 12
MAX_SHAPES = 4
GAP = 8  # minimum distance between two shapes, and from a shape to the edge

SCENES_SHOWN = 5
MIN_SCORE = 0.4
MARGIN = 8
TITLE_HEIGHT = 36


class Shape(NamedTuple):
    name: str
    left: int
    top: int
    side: int

    def is_clear_of(self, other: "Shape") -> bool:
        across = max(self.left - other.left - other.side, other.left - self.left - self.side)
        down = max(self.top - other.top - other.side, other.top - self.top - self.side)
        return max(across, down) >= GAP


def write_scenes(folder: Path, count: int, *, seed: int, labelled: Sequence[str] = SHAPES) -> dict[str, str]:
    """Write `count` images, and boxes for the `labelled` shapes. Returns them as a spec's data source."""
    random = Random(seed)
    ids = {name: number for number, name in enumerate(labelled, 1)}  # from 1, as labelling tools count
    coco = CocoWriter({number: name for name, number in ids.items()})
    for image_id in range(1, count + 1):
        placed, file_name = _arrange(random), f"{image_id:04}.jpg"
        with atomic_write(folder / "images" / file_name) as file:
            _draw(random, placed).save(file, "JPEG", quality=90)
        coco.add_image(image_id, file_name=file_name, width=SCENE_SIDE, height=SCENE_SIDE)
        for name, left, top, side in placed:
            if name in ids:
                coco.add_box(image_id, ids[name], [left, top, side, side])
    coco.write(folder / "annotations.json")
    return {"image_dir": str(folder / "images"), "json_file": str(folder / "annotations.json")}


def _arrange(random: Random) -> list[Shape]:
    placed: list[Shape] = []
    for _ in range(PLACES_TRIED):
        side = random.randint(*SHAPE_SIDES)
        left, top = (random.randint(GAP, SCENE_SIDE - GAP - side) for _ in range(2))
        shape = Shape(random.choice(SHAPES), left, top, side)
        if all(shape.is_clear_of(other) for other in placed):
            placed.append(shape)
    return placed[:MAX_SHAPES]


def _draw(random: Random, shapes: Sequence[Shape]) -> Image.Image:
    """Bright shapes on a dark gradient. Every colour is random, so only the outline tells the class."""
    gradient = Image.linear_gradient("L").resize((SCENE_SIDE, SCENE_SIDE)).rotate(90 * random.randrange(4))
    image = ImageOps.colorize(gradient, _color(random, 5, 25), _color(random, 5, 25))
    pen = ImageDraw.Draw(image)
    for name, left, top, side in shapes:
        right, bottom, color = left + side - 1, top + side - 1, _color(random, 55, 85)  # Pillow's corners are inclusive
        if name == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (left + side * random.uniform(0.3, 0.7), top)], color)
        else:
            {"circle": pen.ellipse, "square": pen.rectangle}[name]((left, top, right, bottom), color)
    return image


def _color(random: Random, darkest: int, lightest: int) -> tuple[int, ...]:
    hue, saturation, lightness = random.randrange(360), random.randint(30, 90), random.randint(darkest, lightest)
    return ImageColor.getrgb(f"hsl({hue}, {saturation}%, {lightness}%)")


def write_sheet(comparison: Comparison, path: Path) -> Path:
    """The first validation scenes, in a row before training and a row after."""
    rows = {"Before": comparison.before, "After": comparison.after}
    step_x, step_y = SCENE_SIDE + MARGIN, TITLE_HEIGHT + SCENE_SIDE
    sheet = Image.new("RGB", (SCENES_SHOWN * step_x + MARGIN, len(rows) * step_y + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for row, (title, detections) in enumerate(rows.items()):
        pen.text((MARGIN, row * step_y + MARGIN), f"{title} (scores of {MIN_SCORE} or more)", "black", font)
        for column, found in enumerate(detections[:SCENES_SHOWN]):
            scene = open_image(comparison.images.path(column))
            drawn = draw_detections(scene, found.above(MIN_SCORE), comparison.classes, outline_width=2)
            sheet.paste(drawn, (MARGIN + column * step_x, row * step_y + TITLE_HEIGHT))
    with atomic_write(path) as file:
        sheet.save(file, "PNG")
    return path
