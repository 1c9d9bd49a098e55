"""Matching a timm, factory or Keras backbone to the tensors of a file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from dino_extend.backbones.discovery import find_maps
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.classes import short_list
from dino_extend.errors import DinoExtendError
from dino_extend.messages import warn
from dino_extend.model.backbones.foreign import ForeignBackbone

_BODY = "backbone.body."
_COUNTER = "num_batches_tracked"


def check_unchanged(backbone: ForeignBackbone, checkpoint: Checkpoint) -> None:
    """The user's code, or timm's, may have changed since the checkpoint was trained."""
    shape, tensors = backbone.shape, checkpoint.tensors
    stored = {key.removeprefix(_BODY): tensor.shape for key, tensor in tensors.items() if key.startswith(_BODY)}
    own = {name: tensor.shape for name, tensor in backbone.body.state_dict().items()}
    differing = [f"the tensor {name}" for name in own | stored if own.get(name) != stored.get(name)]
    if not differing:
        maps = find_maps(backbone.body, shape.source)
        differing = [f"the map {found}" for found in shape.maps if found not in maps]
    if differing:
        trained = checkpoint.metadata.backbone
        assert trained is not None
        raise DinoExtendError(
            f"{shape.source} does not make the backbone of {checkpoint.path}: they differ in {differing[0]}. It was "
            f"trained with {trained.source} and the arguments {trained.arguments}. Use those as they were then. "
            "To train with another backbone in its place, set model.swap_backbone to true."
        )


def load_foreign_weights(backbone: ForeignBackbone, tensors: Mapping[str, Tensor], path: Path) -> None:
    """Every tensor of the backbone must be in the file. What the file has besides, such as a classifier, is left."""
    state = backbone.body.state_dict()
    needed = {name: tensor for name, tensor in state.items() if not name.endswith(_COUNTER)}
    keys = max(_pairings(needed, tensors), key=len, default={})
    if missing := [name for name in needed if name not in keys]:
        raise DinoExtendError(
            f"{path} does not hold the weights of {backbone.shape.source}: {len(missing)} of {len(needed)} tensors "
            f"are missing or of another shape, such as {missing[0]}. Set model.backbone to the one that the file holds."
        )
    backbone.body.load_state_dict(state | {name: tensors[key] for name, key in keys.items()})
    if left := _further_layers(set(keys.values()), tensors):
        warn(f"{path} may be a deeper model's, as {backbone.shape.source} has no place for {short_list(left)}.")


def _pairings(needed: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> Iterator[dict[str, str]]:
    """Each way to give our names the file's keys, whatever wraps either side."""
    names, keys = ({_dotted(key): key for key in side} for side in (needed, tensors))
    first = next(iter(names), "")
    dots = [place for place, letter in enumerate(first) if letter == "."]
    for cut in (place for place in dots if all(dotted.startswith(first[: place + 1]) for dotted in names)):
        for wrapper in (key.removesuffix(first[cut:]) for key in keys if key.endswith(first[cut:])):
            pairs = {name: keys.get(wrapper + dotted[cut:]) for dotted, name in names.items()}
            yield {name: key for name, key in pairs.items() if key and tensors[key].shape == needed[name].shape}


def _dotted(key: str) -> str:
    """With a dot before every part. timm's feature extractors turn `stages.0` into `stages_0`."""
    return "." + key.replace("_", ".")


def _further_layers(used: set[str], tensors: Mapping[str, Tensor]) -> list[str]:
    """The unused keys that differ from a used one only in their numbers, as a classifier's do not."""
    patterns = {re.sub(r"\d+", "", key) for key in used}
    return [key for key in tensors if key not in used and re.sub(r"\d+", "", key) in patterns]
