"""What a reader must know to trust a metric: leaked images, and the input sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dino_extend.core.classes import short_list
from dino_extend.core.files import printable
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing


def leak_note(leaked: Sequence[Path], measures_seen: bool) -> str:
    if measures_seen:
        return "Every one of these images is also a training image, or a copy of one, so the metrics flatter."
    names = short_list([printable(path.name) for path in leaked], 3)
    return f"Left out, as copies of training images: {counted(len(leaked), 'image')} ({names})." if leaked else ""


def leaks_json(leaked: Sequence[Path], measures_seen: bool) -> dict[str, Any]:
    return {"leaked_images": [printable(path) for path in leaked], "measured_on_training_images": measures_seen}


def size_note(before: Preprocessing, after: Preprocessing) -> str:
    if before.size_text != after.size_text:
        return (
            f"The input sizes differ. Before: {before.size_text}. After: {after.size_text}. "
            "The changes include the effect of the size."
        )
    normalisation = " The mean or std differs between the two models, and the changes include the effect of that."
    return f"Input size: {after.size_text}." + normalisation * ((before.mean, before.std) != (after.mean, after.std))
