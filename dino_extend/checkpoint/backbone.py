"""Loads a backbone's own weights, such as an ImageNet classifier's, into a new detector."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from dino_extend.checkpoint.containers import find_container
from dino_extend.checkpoint.files import read_file
from dino_extend.checkpoint.layouts.keys import is_unused
from dino_extend.checkpoint.layouts.tao import BODY, DinoKeys
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import short_list
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.backbones.foreign import ForeignBackbone, find_maps
from dino_extend.models.dino.detector import Dino

_FIRST_LAYERS = ("patch_embed.backbone.stem.0.weight", "layer1.0.conv1.weight", "layers.0.blocks.0.attn.qkv.weight")
_DETECTION_ONLY = ("out_norm", "learnable_downsample", *(f"norm{level}." for level in range(4)))  # of FAN; of Swin
_LATE_MERGING = re.compile(r"^layers\.(\d)(?=\.downsample)")

_BODY = "backbone.body."
_COUNTER = "num_batches_tracked"


def load_backbone(detector: Dino, path: Path) -> list[str]:
    """Returns the parts of the backbone that the file leaves random."""
    if isinstance(detector.backbone, ForeignBackbone):
        load_foreign_weights(detector.backbone, _tensors(path), path)
        return []
    tensors = _from_the_root(_tensors(path), path)
    state, fresh, misfits = detector.backbone.state_dict(), [], []
    for name, own in state.items():
        key = DinoKeys(detector.architecture).stored_keys(f"backbone.{name}")[0].removeprefix(BODY)
        found = tensors.pop(key, None)
        if found is not None and found.shape == own.shape:
            state[name] = found
        elif found is None and key.startswith(_DETECTION_ONLY):
            fresh.append(key.split(".")[0])
        elif not is_unused(BODY + key):
            misfits.append(key)
    misfits += [key for key in tensors if not is_unused(BODY + key) and not key.startswith(_DETECTION_ONLY)]
    if misfits:
        raise DinoExtendError(
            f"{path} is not a {detector.architecture.backbone_name} backbone: {len(misfits)} tensors are missing, "
            f"extra or of another shape, such as {misfits[0]}. Set model.backbone to the one that the file holds."
        )
    detector.backbone.load_state_dict(state)
    return list(dict.fromkeys(fresh))


def _tensors(path: Path) -> dict[str, Tensor]:
    container = find_container(read_file(path), path)
    return container.tensors if container else {}


def _from_the_root(tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Keyed from the backbone's own root, whatever wrapped it when it was saved."""
    for prefix in (key.removesuffix(layer) for key in tensors for layer in _FIRST_LAYERS if key.endswith(layer)):
        inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        if "layers.3.downsample.norm.weight" in inside:  # timm's Swin merges patches at the start of the next stage
            inside = {_LATE_MERGING.sub(lambda at: f"layers.{int(at[1]) - 1}", key): inside[key] for key in inside}
        # NVlabs' loader takes XCiT's name for the positional encoding as well.
        return {key.replace("pos_embeder.", "pos_embed."): value for key, value in inside.items()}
    raise DinoExtendError(
        f"{path} holds no hybrid FAN, ResNet or Swin weights. Point model.pretrained_backbone_path at a file that does."
    )


def check_unchanged(backbone: ForeignBackbone, checkpoint: Checkpoint) -> None:
    """The user's code, or timm's, may have changed since the checkpoint was trained."""
    config, tensors = backbone.config, checkpoint.tensors
    stored = {key.removeprefix(_BODY): tensor.shape for key, tensor in tensors.items() if key.startswith(_BODY)}
    own = {name: tensor.shape for name, tensor in backbone.body.state_dict().items()}
    differing = [f"the tensor {name}" for name in own | stored if own.get(name) != stored.get(name)]
    if not differing:
        maps = find_maps(backbone.body, config.source)
        differing = [f"the map {found}" for found in config.maps if found not in maps]
    if differing:
        trained = checkpoint.metadata.backbone
        assert trained is not None
        raise DinoExtendError(
            f"{config.source} does not make the backbone of {checkpoint.path}: they differ in {differing[0]}. It was "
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
            f"{path} does not hold the weights of {backbone.config.source}: {len(missing)} of {len(needed)} tensors "
            f"are missing or of another shape, such as {missing[0]}. Set model.backbone to the one that the file holds."
        )
    backbone.body.load_state_dict(state | {name: tensors[key] for name, key in keys.items()})
    if left := _further_layers(set(keys.values()), tensors):
        warn(f"{path} may be a deeper model's, as {backbone.config.source} has no place for {short_list(left)}.")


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
