"""From a backbone's name to a shape that a detector can be built from."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dino_extend.backbones.discovery import find_maps, find_size_multiple
from dino_extend.backbones.factories import open_factory
from dino_extend.backbones.keras_files import open_keras
from dino_extend.backbones.pixels import pixel_change
from dino_extend.backbones.timm_models import open_timm, refuse_unprefixed, settle_timm
from dino_extend.errors import DinoExtendError
from dino_extend.model.architecture import LAST_LEVEL, FeatureMap, ForeignShape
from dino_extend.model.backbones.foreign import BuildableShape
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import ModelSpec
from dino_extend.spec.backbone_names import Kind, kind_of


def discover(model_spec: ModelSpec, num_levels: int, preprocessing: Preprocessing) -> BuildableShape:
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
    return buildable(ForeignShape(source, arguments, maps, multiple, pixels), source, {})


def buildable(shape: ForeignShape, source: str, changed_arguments: dict[str, Any]) -> BuildableShape:
    """`source` is what will be opened, so it must be the user's word, or a timm name."""
    arguments = shape.arguments | _plain(changed_arguments)
    make = partial(_open, source, arguments, [found.name for found in shape.maps])
    return BuildableShape(source, arguments, shape.maps, shape.size_multiple, shape.pixels, make=make)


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
