"""Turns a DINO checkpoint into a detector and back, accounting for every tensor."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dino_extend.checkpoint.architecture import hidden_settings, layout_of, read_architecture
from dino_extend.checkpoint.backbone import check_unchanged
from dino_extend.checkpoint.contradictions import contradictions as contradictions
from dino_extend.checkpoint.layouts.keys import Keys, is_unused
from dino_extend.checkpoint.layouts.mmdetection import MMDetection
from dino_extend.checkpoint.layouts.tao import DinoKeys, Idea, Tao
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint, new_checkpoint
from dino_extend.core.classes import display_names
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.architecture import Architecture, ForeignConfig, ResNetConfig
from dino_extend.models.backbones.foreign import ForeignBackbone
from dino_extend.models.backbones.trust import reopen
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec

PARTS = "backbone, input_proj, transformer.encoder, transformer.decoder and bbox_embed"


def is_in_part(detector: Dino, name: str, part: str) -> bool:
    """`part` may be named as TAO names it."""
    return DinoKeys(detector.architecture).is_in_module(name, part)


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Dino:
    """In fp32, on the CPU and in evaluation mode. A factory or a Keras file is opened only if the spec names it."""
    architecture = read_architecture(checkpoint, model_spec)
    if isinstance(architecture.backbone, ForeignConfig):
        backbone = reopen(architecture.backbone, model_spec or ModelSpec(), checkpoint.path)
        architecture = replace(architecture, backbone=backbone)
    with torch.random.fork_rng(devices=[]):  # the starting weights are thrown away, and must not move a seeded run
        detector = Dino(architecture, display_names(checkpoint.metadata.classes))
        if isinstance(detector.backbone, ForeignBackbone):
            check_unchanged(detector.backbone, checkpoint)
    layout = layout_of(checkpoint)
    queries = checkpoint.tensors[layout.queries][: architecture.num_queries]  # fewer under model.max_queries
    _load(detector, layout.keys(architecture), checkpoint.tensors | {layout.queries: queries}, str(checkpoint.path))
    return detector.eval()


def load_tensors(detector: Dino, tensors: Mapping[str, Tensor], source: str) -> None:
    """Fill every weight from a checkpoint's tensors, or raise with all that does not fit."""
    layout = next((each for each in (MMDetection(), Idea()) if each.claims(None, "", tensors)), Tao())
    _load(detector, layout.keys(detector.architecture), tensors, source)


def _load(detector: Dino, keys: Keys, tensors: Mapping[str, Tensor], source: str) -> None:
    state, problems = keys.to_model(tensors, detector.state_dict())
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise DinoExtendError(
            f"{source} is damaged, or is a variant of DINO that does not run here: {'; '.join(problems[:3])}{more}. "
            "Use a whole checkpoint of the standard two-stage DINO."
        )
    detector.load_state_dict(state)


def checkpoint_of(
    detector: Dino, like: Checkpoint | None, metadata: Metadata, weights: Mapping[str, Tensor] | None = None
) -> Checkpoint:
    """The detector's weights, or these in their place, under exactly the keys of the checkpoint that it was built from.

    A backbone that was swapped in has the keys that it would have in a new detector.
    """
    architecture, layout = detector.architecture, layout_of(like) if like else Tao()
    keys = layout.keys(architecture)
    own = keys.to_stored(weights or detector.state_dict())
    tensors = dict(like.tensors) if like else {}
    new_backbone = like is None or _backbone_shapes(tensors, keys) != _backbone_shapes(own, keys)
    if new_backbone:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(keys.swapped)}
        tensors |= keys.unused_tensors()
        has_counters = not isinstance(architecture.backbone, ResNetConfig)  # TAO 5's ResNet has no batch counters
        new = (key for key in own if like is None or key.startswith(keys.swapped))
        tensors |= {key: own[key] for key in new if has_counters or not is_unused(key)}
    tensors |= {key: tensor for key, tensor in own.items() if key in tensors}
    metadata = _with_settings(metadata, architecture)
    if like is None:
        return new_checkpoint(tensors, metadata)
    extras = layout.trained_extras(like.extras, new_backbone)
    return replace(like, path=None, tensors=tensors, metadata=metadata, extras=extras)


def frozen_checkpoint_of(detector: Dino, like: Checkpoint, metadata: Metadata) -> Checkpoint:
    """For a detector that has not changed since it was built from `like`."""
    metadata, extras = (
        _with_settings(metadata, detector.architecture),
        layout_of(like).trained_extras(like.extras, False),
    )
    return replace(like, path=None, metadata=metadata, extras=extras)


def _with_settings(metadata: Metadata, architecture: Architecture) -> Metadata:
    backbone = architecture.backbone if isinstance(architecture.backbone, ForeignConfig) else None
    return replace(metadata, settings=hidden_settings(architecture), backbone=backbone)


def _backbone_shapes(tensors: Mapping[str, Tensor], keys: Keys) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in tensors.items() if key.startswith(keys.swapped) and not is_unused(key)}
