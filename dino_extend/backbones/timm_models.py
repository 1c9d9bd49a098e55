"""`timm:NAME`. Only the models that timm itself registers, so that a name from a checkpoint reads no other file."""

import difflib
from contextlib import suppress
from typing import Any

import timm
from torch import nn

from dino_extend.backbones.discovery import find_maps
from dino_extend.errors import DinoExtendError
from dino_extend.spec.backbone_names import TIMM_PREFIX
from dino_extend.targets import describe_failure

PRETRAINED = "pretrained"
# What frees a transformer from the size that it was trained at: ViT's arguments, and Swin's.
_ANY_SIZE = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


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
    for freeing in _ANY_SIZE if config and config.fixed_input_size else ():
        with suppress(DinoExtendError):
            find_maps(open_timm(source, freeing | arguments), source)
            return source, freeing | arguments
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
