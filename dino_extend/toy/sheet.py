"""One picture of what two detectors find in the same scenes."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from dino_extend.data.images import open_image
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.drawing import draw_detections
from dino_extend.files import atomic_write
from dino_extend.toy.scenes import SCENE_SIDE

SCENES_SHOWN = 5
LOWEST_SCORE = 0.4
MARGIN = 8
TITLE_HEIGHT = 36


def write_sheet(comparison: Comparison, path: Path) -> Path:
    """The first validation scenes, in a row before training and a row after."""
    rows = {"Before": comparison.before, "After": comparison.after}
    step_x, step_y = SCENE_SIDE + MARGIN, TITLE_HEIGHT + SCENE_SIDE
    sheet = Image.new("RGB", (SCENES_SHOWN * step_x + MARGIN, len(rows) * step_y + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for row, (title, detections) in enumerate(rows.items()):
        pen.text((MARGIN, row * step_y + MARGIN), f"{title} (scores of {LOWEST_SCORE} or more)", "black", font)
        for column, found in enumerate(detections[:SCENES_SHOWN]):
            scene = open_image(comparison.images.path(column))
            drawn = draw_detections(scene, found.above(LOWEST_SCORE), comparison.classes, outline_width=2)
            sheet.paste(drawn, (MARGIN + column * step_x, row * step_y + TITLE_HEIGHT))
    with atomic_write(path) as file:
        sheet.save(file, "PNG")
    return path
