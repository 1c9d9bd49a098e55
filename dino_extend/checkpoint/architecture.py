"""Reads a detector's architecture from its tensors, and the spec for what they cannot show."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dino_extend.checkpoint.layouts.tao import BODY, QUERIES
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import (
    BACKBONES,
    Architecture,
    BackboneConfig,
    BranchConfig,
    BranchDepth,
    FanConfig,
    ForeignConfig,
    ResNetConfig,
)
from dino_extend.models.backbones.foreign import pixel_change
from dino_extend.models.backbones.opening import FOREIGN_KEYS, new_backbone
from dino_extend.models.backbones.trust import swaps
from dino_extend.spec import ModelSpec
from dino_extend.spec.target import Kind, kind_of, same_backbone

# Key in the spec's model section -> field of Architecture.
_SPEC_KEYS = {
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
_STAGES = f"{BODY}patch_embed.backbone.stages."
_SUPPORTED = ", ".join(BACKBONES)


def read_architecture(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Architecture:
    if not checkpoint.layout.trainable:
        raise DinoExtendError(
            f"{checkpoint.path} is a checkpoint of the {checkpoint.layout.name} family, which `inspect` and `remap` "
            "handle but which does not run here. Train and evaluate it in its own framework."
        )
    checkpoint.layout.check_variant(checkpoint.extras, checkpoint.path)
    settings = {**checkpoint.metadata.settings, **_fields_set_by(model_spec)}
    try:
        return _within_max_queries(_from_tensors(checkpoint, settings), model_spec)
    except KeyError as missing:
        raise DinoExtendError(
            f"{checkpoint.path} has no tensor {missing}, so it is incomplete or a variant of DINO that does not run "
            "here. Use a whole checkpoint of the standard two-stage DINO."
        ) from None


def architecture_from_spec(
    model_spec: ModelSpec, num_classes: int, preprocessing: Preprocessing | None = None
) -> Architecture:
    """For training with no starting detector."""
    name = model_spec.backbone or "resnet_50"
    count = model_spec.num_feature_levels or max(4, len(model_spec.backbone_layers))
    backbone, levels = new_backbone(name, model_spec, count, preprocessing or Preprocessing())
    architecture = Architecture(
        backbone, num_classes, num_classes + 1, levels, count - len(levels), **_fields_set_by(model_spec)
    )
    if architecture.width % 32 or architecture.width % architecture.num_heads:
        raise DinoExtendError(f"model.hidden_dim is {architecture.width}. Use a multiple of 32 and of model.nheads.")
    return _within_max_queries(architecture, model_spec)


def hidden_settings(architecture: Architecture) -> dict[str, Any]:
    """What a checkpoint must store beside its tensors to give this architecture back."""
    settings = {name: getattr(architecture, name) for name in _HIDDEN_SETTINGS}
    if isinstance(architecture.backbone, FanConfig):
        settings["tapped_block"] = architecture.backbone.tapped_block
    return settings


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    """A message for each spec key that the checkpoint's tensors override."""
    architecture = read_architecture(checkpoint, model_spec)
    actual = {key: getattr(architecture, field) for key, field in _SPEC_KEYS.items()}
    actual["num_feature_levels"] = architecture.num_levels
    asked = {key: getattr(model_spec, key) for key in actual}
    if not swaps(checkpoint.metadata.backbone, model_spec):  # or these keys describe the backbone that training adds
        for key, pair in _backbone_facts(checkpoint, architecture, model_spec).items():
            asked[key], actual[key] = pair
    actual["num_queries"] = len(checkpoint.tensors[QUERIES])
    if model_spec.num_queries == architecture.num_queries:  # perhaps through max_queries
        del asked["num_queries"]
    hints = {"num_queries": " To use fewer, set model.max_queries."} if model_spec.max_queries is None else {}
    hints |= dict.fromkeys(("backbone", *FOREIGN_KEYS), " To train with the spec's, set model.swap_backbone to true.")
    return _awaited_swap(checkpoint, architecture, model_spec) + [
        f"model.{key} is {getattr(model_spec, key)} in the spec, but {checkpoint.path} has {actual[key]}, which wins."
        + hints.get(key, "")
        for key, value in asked.items()
        if value is not None and value != actual[key]
    ]


def _awaited_swap(checkpoint: Checkpoint, architecture: Architecture, model_spec: ModelSpec) -> list[str]:
    asked, actual = model_spec.backbone, architecture.backbone_name
    if asked is None or same_backbone(asked, actual) or not swaps(checkpoint.metadata.backbone, model_spec):
        return []
    return [f"model.backbone is {asked} in the spec, but {checkpoint.path} has {actual}. Only training swaps it in."]


def _backbone_facts(
    checkpoint: Checkpoint, architecture: Architecture, model_spec: ModelSpec
) -> dict[str, tuple[Any, Any]]:
    """For each key, what the spec asks for, if anything, and what there is."""
    built_in = model_spec.backbone if kind_of(model_spec.backbone) is Kind.BUILT_IN else None
    facts: dict[str, tuple[Any, Any]] = {"backbone": (built_in, architecture.backbone_name)}
    if isinstance(architecture.backbone, ForeignConfig):
        names = sorted(found.name for found in architecture.backbone.maps)
        facts["backbone_layers"] = (sorted(model_spec.backbone_layers) or None, names)
        style, given = model_spec.backbone_preprocessing, checkpoint.metadata.preprocessing or Preprocessing()
        if style and pixel_change(nn.Module(), style, given) != architecture.backbone.pixels:
            facts["backbone_preprocessing"] = (style, "another")
        return facts
    facts |= {key: (getattr(model_spec, key) or None, "a built-in backbone") for key in FOREIGN_KEYS}
    if model_spec.return_interm_indices is not None:  # TAO lists the extra level as 4
        levels = [index for index in model_spec.return_interm_indices if index < 4]
        facts["return_interm_indices"] = (levels, list(architecture.backbone_levels))
    return facts


def _within_max_queries(architecture: Architecture, model_spec: ModelSpec | None) -> Architecture:
    limit = model_spec.max_queries if model_spec else None
    return replace(architecture, num_queries=min(limit, architecture.num_queries)) if limit else architecture


def _fields_set_by(model_spec: ModelSpec | None) -> dict[str, Any]:
    values = {field: getattr(model_spec, key, None) for key, field in _SPEC_KEYS.items()}
    return {field: value for field, value in values.items() if value is not None}


def _from_tensors(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Architecture:
    tensors = checkpoint.tensors
    num_levels, width = tensors["transformer.level_embed"].shape
    backbone = checkpoint.metadata.backbone or _backbone(checkpoint, settings)
    projections = {level: tensors.get(f"input_proj.{level}.0.weight") for level in range(num_levels)}
    lateral = [weight for weight in projections.values() if weight is None or weight.shape[-1] == 1]
    architecture = Architecture(
        backbone=backbone,
        num_classes=checkpoint.num_classes,
        num_labels=len(tensors["label_enc.weight"]),
        backbone_levels=_backbone_levels(tensors, backbone, [width if w is None else w.shape[1] for w in lateral]),
        extra_levels=num_levels - len(lateral),
        unprojected_levels=tuple(level for level, weight in projections.items() if weight is None),
        width=width,
        feedforward_width=len(tensors["transformer.decoder.layers.0.linear1.weight"]),
        encoder_layers=_count(tensors, "transformer.encoder.layers."),
        decoder_layers=_count(tensors, "transformer.decoder.layers."),
        num_queries=len(tensors[QUERIES]),
        branches=tuple(
            _branch(tensors, index, class_ids) for index, class_ids in enumerate(checkpoint.metadata.branches)
        ),
        **{name: settings[name] for name in _HIDDEN_SETTINGS if name in settings},
    )
    # The tensors show only heads x levels x points, so the points follow from the heads.
    samples = [
        len(tensors[f"transformer.{attention}.attention_weights.weight"]) // num_levels
        for attention in ("encoder.layers.0.self_attn", "decoder.layers.0.cross_attn")
    ]
    heads = architecture.num_heads
    if any(size % heads for size in (width, *samples)):
        raise DinoExtendError(
            f"The tensors of {checkpoint.path} do not divide among {heads} attention heads. "
            "Set model.nheads to the number that it was trained with."
        )
    return replace(architecture, encoder_points=samples[0] // heads, decoder_points=samples[1] // heads)


def _backbone(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> FanConfig | ResNetConfig:
    tensors = checkpoint.tensors
    if f"{BODY}layer4.0.conv1.weight" in tensors:
        depths = tuple(_count(tensors, f"{BODY}layer{stage}.") for stage in (1, 2, 3, 4))
        return ResNetConfig(bottleneck=f"{BODY}layer1.0.conv3.weight" in tensors, stage_depths=depths)
    if f"{BODY}blocks.0.mlp.temperature" in tensors:
        width, blocks = len(tensors[f"{BODY}blocks.0.gamma1"]), _count(tensors, f"{BODY}blocks.")
        taps = {(fan.width, fan.blocks): fan.tapped_block for fan in BACKBONES.values() if isinstance(fan, FanConfig)}
        tapped_block = settings.get("tapped_block", taps.get((width, blocks)))
        if tapped_block is not None:
            return FanConfig(
                width,
                blocks,
                heads=len(tensors[f"{BODY}blocks.0.mlp.temperature"]),
                tapped_block=tapped_block,
                stage_depths=tuple(_count(tensors, f"{_STAGES}{stage}.blocks.") for stage in (0, 1)),
                stage_widths=tuple(len(tensors[f"{_STAGES}{stage}.blocks.0.gamma"]) for stage in (0, 1)),
                last_width=len(tensors[f"{BODY}learnable_downsample.bias"]),
            )
    raise DinoExtendError(
        f"The backbone of {checkpoint.path} is none of {_SUPPORTED}, so it does not run here: "
        "add classes to it with `remap`, and train the result in the framework that it came from."
    )


def _backbone_levels(tensors: Mapping[str, Tensor], backbone: BackboneConfig, widths: list[int]) -> tuple[int, ...]:
    if isinstance(backbone, ForeignConfig):
        return tuple(range(len(backbone.maps)))
    if isinstance(backbone, FanConfig):
        return tuple(level for level in range(4) if f"{BODY}out_norm{level}.weight" in tensors)
    first_width = 256 if backbone.bottleneck else 64
    return tuple(level for level in range(4) if first_width * 2**level in widths)


def _branch(tensors: Mapping[str, Tensor], index: int, class_ids: tuple[int, ...]) -> BranchConfig:
    queries = len(tensors[f"branches.{index}.query_embedding.weight"])
    parts = {key.split(".")[2] for key in tensors if key.startswith(f"branches.{index}.")}
    depth: BranchDepth = "backbone" if "backbone" in parts else "encoder" if "encoder" in parts else "decoder"
    return BranchConfig(class_ids, queries, _count(tensors, f"branches.{index}.decoder.layers."), depth)


def _count(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered modules lie under `prefix`."""
    pattern = re.compile(re.escape(prefix) + r"(\d+)\.")
    return len({found[1] for key in tensors if (found := pattern.match(key))})
