"""The few pictures that a result shows in a notebook. They are embedded, so a saved notebook keeps them."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dino_extend.data.images import open_image
from dino_extend.display import Figure
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.gallery import PICTURE_SIZE, picture_pairs
from dino_extend.evaluation.outcomes import find_outcomes

PAIRS_SHOWN = 2  # of gains, and of losses
FILES_SHOWN = 4


def gains_and_losses(comparison: Comparison) -> list[Figure]:
    """The first pairs of the report's galleries."""
    outcomes = find_outcomes(comparison)
    return [
        Figure(f"{title}: {pair.objects}\n{pair.file_name}, before and after", [pair.before, pair.after])
        for title, differences in (("Gained", outcomes.gained), ("Lost", outcomes.lost))
        for pair in picture_pairs(comparison, differences)[:PAIRS_SHOWN]
    ]


def first_files(paths: Sequence[Path]) -> list[Figure]:
    figures = []
    for path in paths[:FILES_SHOWN]:
        with suppress(DinoExtendError):  # a result can outlive its files
            figures.append(Figure(path.name, [_thumbnail(path)]))
    return figures


def _thumbnail(path: Path) -> str:
    picture, jpeg = open_image(path), io.BytesIO()
    picture.thumbnail(PICTURE_SIZE)
    picture.save(jpeg, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
