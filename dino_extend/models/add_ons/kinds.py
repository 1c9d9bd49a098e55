"""The kinds of add-on: which one a base gets, how it is built, and how it trains."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, cast

from torch import nn

from dino_extend.core.errors import DinoExtendError
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.add_ons.accurate.encoders import Encoders
from dino_extend.models.add_ons.config import (
    AccurateConfig,
    DecoderConfig,
    DenseConfig,
    Depth,
    HeadConfig,
    PretrainedConfig,
)
from dino_extend.models.add_ons.decoder import DecoderAddOn
from dino_extend.models.add_ons.dense import DenseAddOn
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.add_ons.pretrained import FrozenBackbone, PretrainedAddOn
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import Base

MAX_DECODER_QUERIES, MAX_DECODER_LAYERS = 100, 3


class Recipe(NamedTuple):
    """What a spec leaves open."""

    learning_rate: float | None
    steps: int  # times the square root of the number of images
    values: Mapping[str, Any] = MappingProxyType({})  # by key


RECIPES = {
    "decoder": Recipe(None, 30),
    "dense": Recipe(2e-3, 100),
    "pretrained": Recipe(2e-3, 50),
    "accurate": Recipe(
        2e-3,
        120,
        {
            "train.num_epochs": 3,
            "train.optim.weight_decay": 0.05,
            "train.clip_grad_norm": 1.0,
            "train.ema.enabled": False,
        },
    ),
}


def head_for(architecture: object, depth: Depth | Literal["auto"], *, has_stem: bool = True) -> HeadConfig:
    """Only a DINO's decoder can be copied. `depth` is train.retention.branch_depth."""
    if not isinstance(architecture, Architecture) or depth == "auto":
        return DenseConfig(own_backbone=depth == "backbone", has_stem=has_stem)
    queries, layers = architecture.num_queries, architecture.decoder_layers
    return DecoderConfig(depth, min(queries, MAX_DECODER_QUERIES), min(layers, MAX_DECODER_LAYERS))


def build_add_on(head: HeadConfig, num_classes: int, base: Base, encoders: Mapping[HeadConfig, nn.Module]) -> AddOn:
    """With random weights."""
    if isinstance(head, AccurateConfig):
        return AccurateAddOn(num_classes, cast(Encoders, encoders[head]))
    if isinstance(head, PretrainedConfig):
        return PretrainedAddOn(num_classes, cast(FrozenBackbone, encoders[head]))
    if isinstance(head, DenseConfig):
        return DenseAddOn(head, num_classes, base)
    if not (isinstance(head, DecoderConfig) and isinstance(base, Dino)):
        raise DinoExtendError("The add-on is a copy of a DINO's decoder, and its base is no DINO. Train it again.")
    return DecoderAddOn(head, num_classes, base)
