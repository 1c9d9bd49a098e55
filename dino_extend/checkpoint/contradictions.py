"""Where a spec's model section says something other than a DINO checkpoint's tensors, which win."""

from typing import Any

from torch import nn

from dino_extend.checkpoint.architecture import SPEC_KEYS, layout_of, read_architecture
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import Architecture, ForeignConfig
from dino_extend.models.backbones.foreign import pixel_change
from dino_extend.models.backbones.opening import FOREIGN_KEYS
from dino_extend.models.backbones.trust import swaps
from dino_extend.spec import ModelSpec
from dino_extend.spec.target import Kind, kind_of, same_backbone


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    """A message for each spec key that the checkpoint's tensors override."""
    architecture = read_architecture(checkpoint, model_spec)
    actual = {key: getattr(architecture, field) for key, field in SPEC_KEYS.items()}
    actual["num_feature_levels"] = architecture.num_levels
    asked = {key: getattr(model_spec, key) for key in actual}
    if not swaps(checkpoint.metadata.backbone, model_spec):  # or these keys describe the backbone that training adds
        for key, pair in _backbone_facts(checkpoint, architecture, model_spec).items():
            asked[key], actual[key] = pair
    actual["num_queries"] = len(checkpoint.tensors[checkpoint.layout.queries])
    if model_spec.num_queries == architecture.num_queries:  # perhaps through max_queries
        del asked["num_queries"]
    hints = {"num_queries": " To use fewer, set model.max_queries."} if model_spec.max_queries is None else {}
    hints |= dict.fromkeys(("backbone", *FOREIGN_KEYS), " To train with the spec's, set model.swap_backbone to true.")
    notices = _assumed(checkpoint) + _awaited_swap(checkpoint, architecture, model_spec)
    return notices + [
        f"model.{key} is {getattr(model_spec, key)} in the spec, but {checkpoint.path} has {actual[key]}, which wins."
        + hints.get(key, "")
        for key, value in asked.items()
        if value is not None and value != actual[key]
    ]


def _assumed(checkpoint: Checkpoint) -> list[str]:
    assumption = layout_of(checkpoint).assumption(checkpoint.extras)
    is_trained_here = "num_heads" in checkpoint.metadata.settings
    return [f"{checkpoint.path} {assumption}"] if assumption and not is_trained_here else []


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
