"""What the config in an MMDetection checkpoint says that its tensors do not, and how to keep it true."""

import math
import re
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from dino_extend.checkpoint.layouts.config_text import edit_config, read_config
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.classes import display_names
from dino_extend.core.preprocessing import MAX_SIDE, MIN_SIDE, Preprocessing

Config = dict[str, Any]  # by dotted path

_PIXELS = "model.data_preprocessor"
_ENCODING = "model.positional_encoding"
_ATTENTIONS = ("encoder.layer_cfg.self_attn_cfg", "decoder.layer_cfg.self_attn_cfg", "decoder.layer_cfg.cross_attn_cfg")
_HEADS = tuple(f"model.{attention}.num_heads" for attention in _ATTENTIONS)
_TEST_STEP = re.compile(r"((?:(?:test|val)_dataloader(?:\.dataset)+\.|test_)pipeline\.\d+)\.type")
_OLD_NAME = re.compile(r"\b(positional_encoding|encoder|decoder)_cfg\b")  # as in the checkpoints of late 2022

# The values that run here, for each option in `model` that the tensors do not show.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "type": ("DINO",),
    "data_preprocessor.bgr_to_rgb": (True,),
    "backbone.type": ("ResNet", "SwinTransformer"),
    "backbone.style": ("pytorch",),
    "backbone.dilations": ([1, 1, 1, 1],),
    "backbone.strides": ([1, 2, 2, 2], [4, 2, 2, 2]),
    "backbone.norm_cfg.type": ("BN", "BN2d", "SyncBN", "LN", "BatchNorm2d", "SyncBatchNorm", "LayerNorm"),
    "backbone.norm_cfg.eps": (1e-5,),
    "backbone.act_cfg.type": ("GELU",),
    "backbone.qk_scale": (None,),
    "backbone.use_abs_pos_embed": (False,),
    "neck.type": ("ChannelMapper",),
    "neck.kernel_size": (1,),
    "neck.act_cfg": (None,),
    "neck.norm_cfg.type": ("GN", "GroupNorm"),
    "neck.norm_cfg.num_groups": (32,),
    "encoder.layer_cfg.ffn_cfg.act_cfg.type": ("ReLU",),
    "decoder.layer_cfg.ffn_cfg.act_cfg.type": ("ReLU",),
    "positional_encoding.normalize": (True,),
    "positional_encoding.scale": (2 * math.pi,),
    "bbox_head.type": ("DINOHead",),
    "bbox_head.loss_cls.use_sigmoid": (True,),
}
# What MMDetection takes for an option that a config leaves out, where that matters here.
_DEFAULTS = {
    f"{_PIXELS}.bgr_to_rgb": False,
    f"{_ENCODING}.normalize": False,
    f"{_ENCODING}.temperature": 10000,
    f"{_ENCODING}.offset": 0,
    "model.neck.act_cfg": "ReLU",
    "model.backbone.frozen_stages": -1,
    **dict.fromkeys(_HEADS, 8),
}


def model_config(text: object) -> Config:
    """Empty unless the text describes a whole model."""
    config = read_config(_OLD_NAME.sub(r"\1", text)) if isinstance(text, str) else {}
    return _DEFAULTS | config if "model.type" in config else {}


def unsupported_option(config: Config) -> str | None:
    """The first one, as the config spells it."""
    for option, supported in _SUPPORTED.items():
        value = config.get(f"model.{option}", supported[0])
        value = list(value) if isinstance(value, tuple) else value
        if (value.rpartition(".")[2] if isinstance(value, str) else value) not in supported:  # or mmdet.models.DINO
            return f"model.{option} = {value!r}"
    if not config:
        return None
    is_usable = {path: type(config[path]) is int and 0 < config[path] == config[_HEADS[0]] for path in _HEADS}
    is_usable[f"{_ENCODING}.temperature"] = _are_numbers([config[f"{_ENCODING}.temperature"]], 1, low=1)
    is_usable[f"{_ENCODING}.offset"] = _are_numbers([config[f"{_ENCODING}.offset"]], 1, low=-1)
    is_usable["model.backbone.frozen_stages"] = config["model.backbone.frozen_stages"] in range(-1, 5)
    return next((f"{path} = {config[path]!r}" for path, usable in is_usable.items() if not usable), None)


def settings_of(config: Config) -> dict[str, Any]:
    """As fields of Architecture."""
    if not config or unsupported_option(config):
        return {}
    return {
        "num_heads": config[_HEADS[0]],
        **dict.fromkeys(("pe_temperature_h", "pe_temperature_w"), config[f"{_ENCODING}.temperature"]),
        "pe_offset": config[f"{_ENCODING}.offset"],
        "frozen_stages": int(config["model.backbone.frozen_stages"]) + 1,  # it counts the stem as stage 0
        "frozen_norms": int(config.get("model.backbone.norm_cfg.requires_grad") is False),
    }


def preprocessing_of(config: Config) -> Preprocessing | None:
    """None if the config gives neither a size nor its own normalisation."""
    result = Preprocessing()
    mean, std = config.get(f"{_PIXELS}.mean"), config.get(f"{_PIXELS}.std")
    if _are_numbers(mean, 3, low=0) and _are_numbers(std, 3, low=1e-3):
        result = replace(result, mean=_scaled(mean, 1 / 255), std=_scaled(std, 1 / 255))
    elif config and mean is None:  # the pixels stay in 0..255
        result = replace(result, mean=(0.0,) * 3, std=(1 / 255,) * 3)
    for step in _resize_steps(config):
        width, height = map(int, config[f"{step}.scale"])
        stretch_to = None if config.get(f"{step}.keep_ratio") else (width, height)
        return replace(result, short_side=min(width, height), max_side=max(width, height), stretch_to=stretch_to)
    return None if result == Preprocessing() else result


def updated_config(text: str, metadata: Metadata, num_queries: int | None) -> str:
    """MMDetection's inferencer builds the model, and its pipeline, from this text."""
    names, settings = tuple(display_names(metadata.classes)), metadata.settings
    text = re.sub(r"\b(num_classes ?= ?)\d+", rf"\g<1>{len(names)}", _OLD_NAME.sub(r"\1", text))
    config = model_config(text)
    changes: Config = {path: names for path in config if path.endswith("metainfo.classes")}
    changes |= {path: palette_for(names, config[path]) for path in config if path.endswith("metainfo.palette")}
    if num_queries:
        changes["model.num_queries"] = num_queries
    if "pe_temperature_h" in settings:
        changes[f"{_ENCODING}.temperature"] = settings["pe_temperature_h"]
    if (new := metadata.preprocessing) and new != preprocessing_of(config):
        changes |= {f"{_PIXELS}.mean": list(_scaled(new.mean, 255)), f"{_PIXELS}.std": list(_scaled(new.std, 255))}
        for step in _resize_steps(config):
            changes[f"{step}.scale"] = new.stretch_to or (new.max_side, new.short_side)
            changes[f"{step}.keep_ratio"] = new.stretch_to is None
    return edit_config(text, changes)


def palette_for(names: tuple[str, ...], palette: Any) -> Any:
    """The visualiser needs a colour for each class."""
    return list(islice(cycle(palette), len(names))) if isinstance(palette, list | tuple) else palette


def _resize_steps(config: Config) -> list[str]:
    """The paths of the steps that size an image for testing or validation."""
    steps = (found[1] for path in config if (found := _TEST_STEP.fullmatch(path)) and "Resize" in str(config[path]))
    return sorted(step for step in steps if _are_numbers(config.get(f"{step}.scale"), 2, low=MIN_SIDE, high=MAX_SIDE))


def _are_numbers(values: Any, count: int, low: float, high: float = 1e9) -> bool:
    is_sized = isinstance(values, list | tuple) and len(values) == count
    return is_sized and all(isinstance(value, int | float) and low <= value <= high for value in values)


def _scaled(values: Any, factor: float) -> tuple[float, ...]:
    return tuple(float(f"{value * factor:.9g}") for value in values)  # so that 123.675 / 255 is exactly 0.485
