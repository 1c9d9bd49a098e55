"""The settings of a transformers image processor, as our preprocessing and back."""

import re
from pathlib import Path
from typing import Any

from PIL import Image

from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import MAX_SIDE, Preprocessing
from dino_extend.models.transformers.families import Family

# By the processor's type: where it differs from DETR's, unless its file says otherwise.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Detr": {},
    "ConditionalDetr": {},
    "DeformableDetr": {},
    "RTDetr": {"size": {"height": 640, "width": 640}, "do_normalize": False, "do_pad": False},
    "RfDetr": {"antialias": False},
}
_SHOWN = ("size", "pad_size", "resample", "image_mean", "image_std", "rescale_factor")


def read_processor(settings: dict[str, Any], family: Family, source: Path) -> Preprocessing:
    if (name := _type_of(settings, family)) not in _DEFAULTS:
        warn(
            f"The image processor of {source} is of the type {name}, which is not known here. Its settings are read as "
            f"{family.title}'s processor reads them, so the outputs may differ from transformers'."
        )
    try:
        preprocessing = _preprocessing(settings, family)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, OverflowError):
        shown = {key: settings[key] for key in _SHOWN if key in settings}
        raise DinoExtendError(
            f"The image processor of {source} has unusable settings: {shown}. Save it again from transformers."
        ) from None
    if settings.get("do_resize") is False:
        warn(
            f"The image processor of {source} leaves resizing to its caller, so the input size is a guess: "
            f"{preprocessing.size_text}. To store the size that it was trained at, run `remap` with --input-size."
        )
    return preprocessing


def _type_of(settings: dict[str, Any], family: Family) -> str:
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or family.processor
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))


def _preprocessing(settings: dict[str, Any], family: Family) -> Preprocessing:
    defaults, usual = _DEFAULTS.get(_type_of(settings, family), _DEFAULTS[family.processor]), Preprocessing()
    given = defaults | {key: value for key, value in settings.items() if value is not None}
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
    stretch_to = fit_within = None
    if size.get("shortest_edge"):
        short, long = int(size["shortest_edge"]), int(size.get("longest_edge") or MAX_SIDE)
    elif size.get("max_height"):
        short, long = sorted(fit_within := _width_and_height(size, "max_"))
    else:
        short, long = sorted(stretch_to := _width_and_height(size))
    # Without pad_size, do_pad only evens out a batch.
    pad_size = given.get("pad_size") if given.get("do_pad", True) else None
    return Preprocessing(
        mean,
        std,
        short,
        long,
        stretch_to,
        rounding="transformers",
        antialias=defaults.get("antialias", True),  # no setting changes it
        fit_within=fit_within,
        pad_to=_width_and_height(pad_size) if pad_size else None,
        resample=int(Image.Resampling(given.get("resample", usual.resample))),
    )


def _width_and_height(size: dict[str, Any] | int, prefix: str = "") -> tuple[int, int]:
    width, height = (int(size[prefix + side] if isinstance(size, dict) else size) for side in ("width", "height"))
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise ValueError
    return width, height


def updated_processor(settings: dict[str, Any], family: Family, wanted: Preprocessing | None) -> dict[str, Any]:
    """The same settings, unless they no longer give `wanted`."""
    if wanted is None or _preprocessing(settings, family) == wanted:
        return settings
    size = {"shortest_edge": wanted.short_side, "longest_edge": wanted.max_side}
    if sides := wanted.stretch_to or wanted.fit_within:
        size = _as_setting(sides, "max_" if wanted.fit_within else "")
    changed = {
        "size": size,
        "image_mean": list(wanted.mean),
        "image_std": list(wanted.std),
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
        **({"pad_size": _as_setting(wanted.pad_to)} if wanted.pad_to else {}),
    }
    return {key: value for key, value in settings.items() if key != "max_size"} | changed


def _as_setting(size: tuple[int, int], prefix: str = "") -> dict[str, int]:
    return {f"{prefix}width": size[0], f"{prefix}height": size[1]}
