"""The backbone that a spec asks training to bring in, for a new detector or in place of a trained one's."""

from dataclasses import replace

from dino_extend.backbones.opening import discover
from dino_extend.errors import DinoExtendError
from dino_extend.model.architecture import BACKBONES, LAST_LEVEL, Architecture, BackboneShape
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import ModelSpec, Spec
from dino_extend.spec.backbone_names import Kind, kind_of

FOREIGN_KEYS = ("backbone_args", "backbone_layers", "backbone_preprocessing")


def new_backbone(
    name: str, model_spec: ModelSpec, num_levels: int, preprocessing: Preprocessing
) -> tuple[BackboneShape, tuple[int, ...]]:
    """Its shape, and which of its levels the detector reads."""
    if kind_of(name) is Kind.BUILT_IN:
        return _built_in(name, model_spec), _built_in_levels(model_spec, num_levels)
    shape = discover(model_spec, num_levels, preprocessing)
    if len(shape.maps) > num_levels:
        raise DinoExtendError(
            f"The spec reads {len(shape.maps)} maps of {name}, but the detector has {num_levels} feature levels. "
            f"Name at most {num_levels} in model.backbone_layers."
        )
    return shape, tuple(range(len(shape.maps)))


def swapped_architecture(trained: Architecture, spec: Spec, preprocessing: Preprocessing) -> Architecture:
    """The transformer's weights fix the number of levels, so extra ones make up what the new backbone lacks."""
    name = spec.model.backbone
    if name is None:
        raise DinoExtendError("model.swap_backbone is true, but model.backbone is not set. Name the new backbone.")
    if spec.train.retention.mode == "exact":
        raise DinoExtendError(
            f"train.retention.mode exact keeps the old outputs as they are, so it cannot swap {trained.backbone_name} "
            f"for {name}. Use distill, or keep the backbone."
        )
    backbone, levels = new_backbone(name, spec.model, trained.num_levels, preprocessing)
    extra_levels = trained.num_levels - len(levels)
    return replace(trained, backbone=backbone, backbone_levels=levels, extra_levels=extra_levels, unprojected_levels=())


def _built_in(name: str, model_spec: ModelSpec) -> BackboneShape:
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
