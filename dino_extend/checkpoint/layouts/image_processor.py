"""The settings of a transformers image processor, as our preprocessing and back."""

from pathlib import Path
from typing import Any

from PIL import Image

from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import MAX_SIDE, Preprocessing
from dino_extend.models.transformers.families import Family

_AS_HERE = {"do_resize": True, "resample": int(Image.Resampling.BILINEAR), "pad_size": None}


def read_processor(settings: dict[str, Any], source: Path) -> Preprocessing:
    if others := [f"{key} is {settings[key]}" for key, own in _AS_HERE.items() if settings.get(key) not in (own, None)]:
        warn(
            f"In the image processor of {source}, {' and '.join(others)}. Here images are always resized, bilinearly, "
            "and are not padded, so the outputs may differ from transformers'."
        )
    try:
        return _preprocessing(settings)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        shown = {key: settings[key] for key in ("size", "image_mean", "image_std", "rescale_factor") if key in settings}
        raise DinoExtendError(
            f"The image processor of {source} has unusable settings: {shown}. Save it again from transformers."
        ) from None


def _preprocessing(settings: dict[str, Any]) -> Preprocessing:
    given, usual = {key: value for key, value in settings.items() if value is not None}, Preprocessing()
    normalises = given.get("do_normalize", True)
    scale = round(255 * (given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1), 6)
    mean, std = (
        tuple(value / scale for value in (values if isinstance(values, list | tuple) else [values] * 3))
        for values in (
            given.get("image_mean", usual.mean) if normalises else 0.0,
            given.get("image_std", usual.std) if normalises else 1.0,
        )
    )
    size = given.get("size", usual.short_side)
    if not isinstance(size, dict):  # as older releases wrote it
        size = {"shortest_edge": size, "longest_edge": given.get("max_size", usual.max_side)}
    sides = {key: int(side) for key, side in size.items() if side}
    stretch_to = (sides["width"], sides["height"]) if "height" in sides else None
    if "shortest_edge" in sides:
        short, long = sides["shortest_edge"], sides.get("longest_edge", MAX_SIDE)
    else:
        short, long = sorted(stretch_to or (sides["max_width"], sides["max_height"]))
    return Preprocessing(
        mean, std, short, long, stretch_to, rounding="transformers", antialias=given.get("antialias", True)
    )


def updated_processor(settings: dict[str, Any], family: Family, wanted: Preprocessing | None) -> dict[str, Any]:
    """The same settings, unless they no longer give `wanted`."""
    if wanted is None or _preprocessing(family.processor | settings) == wanted:
        return settings
    size = {"shortest_edge": wanted.short_side, "longest_edge": wanted.max_side}
    changed = {
        "size": dict(zip(("width", "height"), wanted.stretch_to, strict=True)) if wanted.stretch_to else size,
        "image_mean": list(wanted.mean),
        "image_std": list(wanted.std),
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    }
    return {key: value for key, value in settings.items() if key != "max_size"} | changed
