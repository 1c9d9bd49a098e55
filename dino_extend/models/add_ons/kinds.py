"""Builds each kind of add-on, and says which kind a base gets."""

from typing import Literal

from dino_extend.core.errors import DinoExtendError
from dino_extend.models.add_ons.config import DecoderConfig, DenseConfig, Depth, HeadConfig
from dino_extend.models.add_ons.decoder import DecoderAddOn
from dino_extend.models.add_ons.dense import DenseAddOn
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.architecture import Architecture
from dino_extend.models.dino.detector import Dino
from dino_extend.models.protocol import Base

MAX_DECODER_QUERIES, MAX_DECODER_LAYERS = 100, 3


def head_for(architecture: object, depth: Depth | Literal["auto"]) -> HeadConfig:
    """Only a DINO's decoder can be copied. `depth` is train.retention.branch_depth."""
    if not isinstance(architecture, Architecture) or depth == "auto":
        return DenseConfig(own_backbone=depth == "backbone")
    queries, layers = architecture.num_queries, architecture.decoder_layers
    return DecoderConfig(depth, min(queries, MAX_DECODER_QUERIES), min(layers, MAX_DECODER_LAYERS))


def build_add_on(head: HeadConfig, num_classes: int, base: Base) -> AddOn:
    """With random weights."""
    if isinstance(head, DenseConfig):
        return DenseAddOn(head, num_classes, base)
    if not isinstance(base, Dino):
        raise DinoExtendError("The add-on is a copy of a DINO's decoder, and its base is no DINO. Train it again.")
    return DecoderAddOn(head, num_classes, base)
