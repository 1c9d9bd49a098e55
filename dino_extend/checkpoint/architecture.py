"""Reads a detector's architecture from its tensors, and the spec for what they cannot show.

It imports no model, so that `inspect` and `remap` start quickly.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from dino_extend.checkpoint.layouts.keys import DinoLayout, Keys
from dino_extend.checkpoint.layouts.opaque import Opaque
from dino_extend.checkpoint.layouts.transformers import Transformers
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import (
    BACKBONES,
    Architecture,
    BackboneConfig,
    BuiltInConfig,
    FanConfig,
    ForeignConfig,
    ResNetConfig,
    SwinConfig,
)
from dino_extend.models.opaque.function import Function
from dino_extend.models.opaque.graph import Graph
from dino_extend.models.transformers.families import TransformersArchitecture
from dino_extend.spec import ModelSpec

# Key in the spec's model section -> field of Architecture.
SPEC_KEYS = {
    "num_queries": "num_queries",
    "hidden_dim": "width",
    "dim_feedforward": "feedforward_width",
    "enc_layers": "encoder_layers",
    "dec_layers": "decoder_layers",
    "nheads": "num_heads",
    "enc_n_points": "encoder_points",
    "dec_n_points": "decoder_points",
    "pe_temperatureH": "pe_temperature_h",
    "pe_temperatureW": "pe_temperature_w",
}
_HIDDEN_SETTINGS = ("num_heads", "pe_temperature_h", "pe_temperature_w", "inverse_sigmoid_eps")
_RARE_SETTINGS = ("pe_offset", "frozen_stages", "frozen_norms")  # stored only where they are not 0
_CLASS_KEYS = ("id2label", "label2id", "num_labels")  # of a transformers config

AnyArchitecture = Architecture | TransformersArchitecture | Graph | Function


def stored_architecture(checkpoint: Checkpoint) -> AnyArchitecture:
    """Of any family, with no spec. Raises if the checkpoint does not run here."""
    if isinstance(checkpoint.layout, Opaque):
        return checkpoint.layout.base(checkpoint.path)
    is_transformers = isinstance(checkpoint.layout, Transformers)
    return transformers_architecture(checkpoint) if is_transformers else read_architecture(checkpoint)


def transformers_architecture(checkpoint: Checkpoint) -> TransformersArchitecture:
    config = {key: value for key, value in checkpoint.extras["config"].items() if key not in _CLASS_KEYS}
    # The published padding is the least: it grows with the input, and the baseline runs at the published size.
    sizes = (checkpoint.metadata.published_preprocessing, checkpoint.metadata.preprocessing)
    pad_to = next((size.pad_to for size in sizes if size and size.pad_to), None)
    return TransformersArchitecture(config, checkpoint.num_classes, pad_to)


def layout_of(checkpoint: Checkpoint) -> DinoLayout:
    if not isinstance(checkpoint.layout, DinoLayout):
        raise DinoExtendError(
            f"{checkpoint.path} is a checkpoint of the {checkpoint.layout.name} family, which `inspect` and `remap` "
            "handle but which does not run here. Train and evaluate it in its own framework."
        )
    return checkpoint.layout


def read_architecture(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Architecture:
    layout = layout_of(checkpoint)
    layout.check_variant(checkpoint.extras, checkpoint.path)
    settings = {**layout.settings(checkpoint.extras), **checkpoint.metadata.settings, **_fields_set_by(model_spec)}
    try:
        return _within_max_queries(_from_tensors(checkpoint, layout.keys, settings), model_spec)
    except KeyError as missing:
        raise DinoExtendError(
            f"{checkpoint.path} has no tensor {missing}, so it is incomplete or a variant of DINO that does not run "
            "here. Use a whole checkpoint of the standard two-stage DINO."
        ) from None


def architecture_from_spec(
    model_spec: ModelSpec, num_classes: int, preprocessing: Preprocessing | None = None
) -> Architecture:
    """For training with no starting detector."""
    from dino_extend.models.backbones.opening import new_backbone

    name = model_spec.backbone or "resnet_50"
    count = model_spec.num_feature_levels or max(4, len(model_spec.backbone_layers))
    backbone, levels = new_backbone(name, model_spec, count, preprocessing or Preprocessing())
    architecture = Architecture(
        backbone, num_classes, num_classes + 1, levels, count - len(levels), **_fields_set_by(model_spec)
    )
    if isinstance(backbone, SwinConfig):  # only TAO 7 has Swin, and it projects no map that is already wide enough
        fitting = (index for index, level in enumerate(levels) if backbone.stage_widths[level] == architecture.width)
        architecture = replace(architecture, unprojected_levels=tuple(fitting))
    if architecture.width % 32 or architecture.width % architecture.num_heads:
        raise DinoExtendError(f"model.hidden_dim is {architecture.width}. Use a multiple of 32 and of model.nheads.")
    return _within_max_queries(architecture, model_spec)


def hidden_settings(architecture: Architecture) -> dict[str, Any]:
    """What a checkpoint must store beside its tensors to give this architecture back."""
    settings = {name: getattr(architecture, name) for name in _HIDDEN_SETTINGS}
    settings |= {name: +value for name in _RARE_SETTINGS if (value := getattr(architecture, name))}  # True as 1
    if isinstance(architecture.backbone, FanConfig):
        settings["tapped_block"] = architecture.backbone.tapped_block
    return settings


def _within_max_queries(architecture: Architecture, model_spec: ModelSpec | None) -> Architecture:
    limit = model_spec.max_queries if model_spec else None
    return replace(architecture, num_queries=min(limit, architecture.num_queries)) if limit else architecture


def _fields_set_by(model_spec: ModelSpec | None) -> dict[str, Any]:
    values = {field: getattr(model_spec, key, None) for key, field in SPEC_KEYS.items()}
    return {field: value for field, value in values.items() if value is not None}


def _from_tensors(checkpoint: Checkpoint, keys: type[Keys], settings: Mapping[str, Any]) -> Architecture:
    tensors, key = checkpoint.tensors, keys.key
    backbone = checkpoint.metadata.backbone or _backbone(checkpoint, keys, settings)
    num_levels, width = tensors[key("pyramid.level_embedding")].shape
    projections = keys.projections(tensors, num_levels)
    levels = _backbone_levels(tensors, keys, backbone, [width if w is None else w.shape[1] for w in projections])
    if not levels:
        raise KeyError(key("pyramid.projections.0.conv.weight"))
    architecture = Architecture(
        backbone=backbone,
        num_classes=checkpoint.num_classes,
        num_labels=len(tensors[key("head.label_embedding.weight")]),
        backbone_levels=levels,
        extra_levels=num_levels - len(projections),
        unprojected_levels=tuple(level for level, weight in enumerate(projections) if weight is None),
        width=width,
        feedforward_width=len(tensors[key("head.decoder.layers.0.feed_forward.expand.weight")]),
        encoder_layers=_count(tensors, key("encoder.layers.")),
        decoder_layers=_count(tensors, key("head.decoder.layers.")),
        num_queries=len(tensors[key("head.query_embedding.weight")]),
        **{name: settings[name] for name in (*_HIDDEN_SETTINGS, *_RARE_SETTINGS) if name in settings},
        **keys.traits,
    )
    # The tensors show only heads x levels x points, so the points follow from the heads.
    samples = [
        len(tensors[key(f"{attention}.attention_weights.weight")]) // num_levels
        for attention in ("encoder.layers.0.attention", "head.decoder.layers.0.cross_attention")
    ]
    heads = architecture.num_heads
    if any(size % heads for size in (width, *samples)):
        raise DinoExtendError(
            f"The tensors of {checkpoint.path} do not divide among {heads} attention heads. "
            "Set model.nheads to the number that it was trained with."
        )
    return replace(architecture, encoder_points=samples[0] // heads, decoder_points=samples[1] // heads)


def _backbone(checkpoint: Checkpoint, keys: type[Keys], settings: Mapping[str, Any]) -> BuiltInConfig:
    tensors = checkpoint.tensors
    if config := _resnet(tensors, keys) or _swin(tensors, keys) or _fan(tensors, keys, settings):
        return config
    raise DinoExtendError(
        f"The backbone of {checkpoint.path} is no FAN, ResNet or Swin, so it does not run here: "
        "add classes to it with `remap`, and train the result in its own framework."
    )


def _resnet(tensors: Mapping[str, Tensor], keys: type[Keys]) -> ResNetConfig | None:
    stages = [keys.key(f"backbone.stages.{stage}.", ResNetConfig) for stage in range(4)]
    if f"{stages[-1]}0.conv1.weight" not in tensors:
        return None
    return ResNetConfig(f"{stages[0]}0.conv3.weight" in tensors, tuple(_count(tensors, stage) for stage in stages))


def _swin(tensors: Mapping[str, Tensor], keys: type[Keys]) -> SwinConfig | None:
    key = partial(keys.key, backbone=SwinConfig)
    stages = [f"backbone.stages.{stage}.blocks." for stage in range(4)]
    tables = [key(f"{stage}0.attn.relative_position_bias_table") for stage in stages]  # ((2 x window - 1)^2, heads)
    if tables[0] not in tensors:
        return None
    return SwinConfig(
        width=len(tensors[key("backbone.stem.0.weight")]),
        stage_depths=tuple(_count(tensors, key(stage)) for stage in stages),
        stage_heads=tuple(tensors[table].shape[-1] for table in tables),
        window=(math.isqrt(len(tensors[tables[0]])) + 1) // 2,
    )


def _fan(tensors: Mapping[str, Tensor], keys: type[Keys], settings: Mapping[str, Any]) -> FanConfig | None:
    key = partial(keys.key, backbone=FanConfig)
    temperatures = tensors.get(key("backbone.blocks.0.channel_attention.temperature"))
    if temperatures is None:
        return None
    width, blocks = len(tensors[key("backbone.blocks.0.gamma1")]), _count(tensors, key("backbone.blocks."))
    taps = {(fan.width, fan.blocks): fan.tapped_block for fan in BACKBONES.values() if isinstance(fan, FanConfig)}
    tapped_block = settings.get("tapped_block", taps.get((width, blocks)))
    if tapped_block is None:
        return None
    stages = [key(f"backbone.stages.{stage}.blocks.") for stage in (0, 1)]
    return FanConfig(
        width,
        blocks,
        heads=len(temperatures),
        tapped_block=tapped_block,
        stage_depths=tuple(_count(tensors, stage) for stage in stages),
        stage_widths=tuple(len(tensors[f"{stage}0.gamma"]) for stage in stages),
        last_width=len(tensors[key("backbone.downsample.bias")]),
    )


def _backbone_levels(
    tensors: Mapping[str, Tensor], keys: type[Keys], backbone: BackboneConfig, widths: list[int]
) -> tuple[int, ...]:
    if isinstance(backbone, ForeignConfig):
        return tuple(range(len(backbone.maps)))
    if not isinstance(backbone, ResNetConfig):
        norms = (keys.key(f"backbone.out_norms.{level}.weight", type(backbone)) for level in range(4))
        return tuple(level for level, norm in enumerate(norms) if norm in tensors)
    first_width = 256 if backbone.bottleneck else 64
    return tuple(level for level in range(4) if first_width * 2**level in widths)


def _count(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered modules lie under `prefix`."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
    return len({found[1] for key in tensors if (found := pattern.match(key))})
