"""Resolves a backbone's name (built-in, timm, factory or Keras file) to a config to build it from."""

import difflib
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import timm
import torch
from torch import Tensor, nn

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import (
    BACKBONES,
    LAST_LEVEL,
    Architecture,
    BackboneConfig,
    FeatureMap,
    ForeignConfig,
)
from dino_extend.models.backbones.foreign import (
    SMALL,
    BuildableConfig,
    find_maps,
    find_size_multiple,
    output_shapes,
    pixel_change,
)
from dino_extend.models.backbones.keras import KerasBody, import_keras, open_keras
from dino_extend.spec import ModelSpec, Spec
from dino_extend.spec.target import TIMM_PREFIX, Kind, kind_of
from dino_extend.spec.user_code import describe_failure, resolve

_made: WeakSet[nn.Module] = WeakSet()

PRETRAINED = "pretrained"
# The arguments that let a ViT or a Swin accept any input size.
_ANY_SIZE = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


FOREIGN_KEYS = ("backbone_args", "backbone_layers", "backbone_preprocessing")


def open_factory(source: str, arguments: dict[str, Any]) -> nn.Module:
    factory = resolve(source, "model.backbone")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise DinoExtendError(f"model.backbone: {source} is not a factory. Name a function or class that makes one.")
    try:
        # Not `user_code.instantiate`: arguments can come from a checkpoint, and must never be taken for code.
        module = factory(**arguments)
    except Exception as error:
        raise DinoExtendError(
            f"model.backbone: {source} failed with {describe_failure(error)} Check model.backbone_args: {arguments}."
        ) from error
    is_keras = "keras" in sys.modules and isinstance(module, sys.modules["keras"].Model) and import_keras()
    if not isinstance(module, nn.Module):
        raise DinoExtendError(f"model.backbone: {source} returned a {type(module).__name__}. Return an nn.Module.")
    if module in _made:  # the teacher and the student would share their weights
        raise DinoExtendError(f"model.backbone: {source} returned the same module twice. Make a new one in each call.")
    _made.add(module)
    return _storable(KerasBody(module) if is_keras else module.cpu(), source)


def _storable(module: nn.Module, source: str) -> nn.Module:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        output_shapes(module, SMALL, source)  # gives lazy layers their sizes
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor) or not value.isfinite().all():
            raise DinoExtendError(
                f"model.backbone: the state of {source} holds {name}, but a checkpoint stores only finite tensors. "
                "Leave it out of state_dict(), for example with register_buffer(..., persistent=False)."
            )
    return module


def open_timm(source: str, arguments: dict[str, Any]) -> nn.Module:
    """With random weights. It never downloads."""
    name = _registered(source)
    for key, value in arguments.items():
        if not all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value])):
            raise DinoExtendError(
                f"model.backbone_args.{key} is {value!r}, but {source} takes only numbers, true, false and lists of "
                "them. For anything else, call timm.create_model in a factory."
            )
    try:
        return _create(name, arguments, pretrained=False)
    except Exception as error:
        raise DinoExtendError(
            f"timm cannot make feature maps of {source}: {describe_failure(error)} "
            "Check model.backbone_args, or choose another model."
        ) from error


def pretrained_timm(source: str, arguments: dict[str, Any]) -> nn.Module:
    try:
        return _create(_registered(source), arguments, pretrained=True)
    except Exception as error:
        raise DinoExtendError(
            f"Cannot get the pretrained weights of {source}: {describe_failure(error)} Give a copy of them as "
            f"model.pretrained_backbone_path, or start from random weights with model.backbone_args.{PRETRAINED}=false."
        ) from error


def settle_timm(source: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """What to store: the name with its tag, as timm's default can change, and arguments that allow any size."""
    config = timm.models.get_pretrained_cfg(_registered(source))
    if config and config.tag and "." not in source:
        source = f"{source}.{config.tag}"
    for any_size in _ANY_SIZE if config and config.fixed_input_size else ():
        with suppress(DinoExtendError):
            find_maps(open_timm(source, any_size | arguments), source)
            return source, any_size | arguments
    return source, arguments


def refuse_unprefixed(source: str) -> None:
    """A name as it is copied from timm's lists, or from a model's page, would be taken for a factory's."""
    name = source.removeprefix("timm/")
    if timm.is_model_pretrained(name):
        raise DinoExtendError(f"model.backbone is {source}. For timm's model, write {TIMM_PREFIX}{name}.")


def _create(name: str, arguments: dict[str, Any], pretrained: bool) -> nn.Module:
    arguments = arguments | {PRETRAINED: pretrained, "features_only": True}
    return timm.create_model(name, **arguments)


def _registered(source: str) -> str:
    name = source.removeprefix(TIMM_PREFIX)
    known = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1)
        raise DinoExtendError(
            f"{source} is not among the models of timm {timm.__version__}. "
            + (f"Did you mean {TIMM_PREFIX}{nearest[0]}? " if nearest else "timm.list_models() gives their names. ")
            + "A hub repository or a folder needs a factory."
        )
    return name


def discover(model_spec: ModelSpec, num_levels: int, preprocessing: Preprocessing) -> BuildableConfig:
    """The spec's backbone, measured by running it."""
    assert model_spec.backbone is not None
    source, arguments = model_spec.backbone, _plain(model_spec.backbone_args)
    refuse_unprefixed(source)
    with torch.random.fork_rng(devices=[]):
        if kind_of(source) is Kind.TIMM:
            source, arguments = settle_timm(source, arguments)
        module = _open(source, arguments, model_spec.backbone_layers)
        maps = _choose(find_maps(module, source), model_spec, num_levels)
        multiple = find_size_multiple(module, source)
    pixels = pixel_change(module, model_spec.backbone_preprocessing, preprocessing)
    return buildable(ForeignConfig(source, arguments, maps, multiple, pixels), source, {})


def buildable(config: ForeignConfig, source: str, changed_arguments: dict[str, Any]) -> BuildableConfig:
    """`source` is what will be opened, so it must come from the user or be a timm name."""
    arguments = config.arguments | _plain(changed_arguments)
    make = partial(_open, source, arguments, [found.name for found in config.maps])
    return BuildableConfig(source, arguments, config.maps, config.size_multiple, config.pixels, make=make)


def _open(source: str, arguments: dict[str, Any], layers: Sequence[str]) -> nn.Module:
    if kind_of(source) is Kind.TIMM:
        return open_timm(source, arguments)
    if kind_of(source) is Kind.FACTORY:
        return open_factory(source, arguments)
    if arguments:
        raise DinoExtendError(f"{source} is a Keras file, which takes no arguments. Remove model.backbone_args.")
    return open_keras(Path(source), layers)


def _plain(arguments: dict[str, Any]) -> dict[str, Any]:
    """As a checkpoint gives them back."""
    return json.loads(json.dumps(arguments))


def _choose(maps: list[FeatureMap], model_spec: ModelSpec, num_levels: int) -> tuple[FeatureMap, ...]:
    """By name, else by TAO's level numbers, else the coarsest, to which DINO adds one level of its own."""
    by_name, by_stride = {found.name: found for found in maps}, {found.stride: found for found in maps}
    choices = f"Its feature maps are {', '.join(map(str, maps))}."
    if names := model_spec.backbone_layers:
        if unknown := [name for name in names if name not in by_name]:
            raise DinoExtendError(
                f"model.backbone_layers has {', '.join(unknown)}, which is no map of {model_spec.backbone}. {choices}"
            )
        return tuple(found for found in maps if found.name in names)
    if strides := sorted({4 * 2**level for level in model_spec.return_interm_indices or () if level <= LAST_LEVEL}):
        if not by_stride.keys() >= set(strides):
            raise DinoExtendError(
                f"model.return_interm_indices asks {model_spec.backbone} for the strides {strides}. {choices} "
                "Remove that key, or choose maps with model.backbone_layers."
            )
        return tuple(by_stride[stride] for stride in strides)
    return tuple(maps[-max(num_levels - 1, 1) :])


def new_backbone(
    name: str, model_spec: ModelSpec, num_levels: int, preprocessing: Preprocessing
) -> tuple[BackboneConfig, tuple[int, ...]]:
    """Its config, and which of its levels the detector reads."""
    if kind_of(name) is Kind.BUILT_IN:
        return _built_in(name, model_spec), _built_in_levels(model_spec, num_levels)
    config = discover(model_spec, num_levels, preprocessing)
    if len(config.maps) > num_levels:
        raise DinoExtendError(
            f"The spec reads {len(config.maps)} maps of {name}, but the detector has {num_levels} feature levels. "
            f"Name at most {num_levels} in model.backbone_layers."
        )
    return config, tuple(range(len(config.maps)))


def swapped_architecture(trained: Architecture, spec: Spec, preprocessing: Preprocessing) -> Architecture:
    """The transformer's weights fix the number of levels, so extra ones make up what the new backbone lacks."""
    name = spec.model.backbone
    if name is None:
        raise DinoExtendError("model.swap_backbone is true, but model.backbone is not set. Name the new backbone.")
    backbone, levels = new_backbone(name, spec.model, trained.num_levels, preprocessing)
    extra_levels = trained.num_levels - len(levels)
    thawed = replace(trained, frozen_stages=0, frozen_norms=False)
    return replace(thawed, backbone=backbone, backbone_levels=levels, extra_levels=extra_levels, unprojected_levels=())


def _built_in(name: str, model_spec: ModelSpec) -> BackboneConfig:
    if name not in BACKBONES:
        raise DinoExtendError(
            f"model.backbone is {name!r}, which does not train here. Choose one of {', '.join(BACKBONES)}; "
            "or timm:NAME, a factory such as mine.py:make, or a Keras file."
        )
    if key := next((key for key in FOREIGN_KEYS if getattr(model_spec, key)), None):
        raise DinoExtendError(f"model.{key} is for timm, factory and Keras backbones, and {name} is none. Remove it.")
    return BACKBONES[name]


def _built_in_levels(model_spec: ModelSpec, num_levels: int) -> tuple[int, ...]:
    indices = model_spec.return_interm_indices or range(0 if num_levels == 5 else 1, 5)
    levels = tuple(sorted(index for index in indices if index <= LAST_LEVEL))
    if not 0 < len(levels) <= num_levels:
        raise DinoExtendError(
            f"model.return_interm_indices is {list(indices)}, which does not fit model.num_feature_levels = "
            f"{num_levels}. List between one and that many of the backbone's levels 0 to 3."
        )
    return levels
