"""Loads a backbone's own weights, such as an ImageNet classifier's, into a new detector."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dino_extend.checkpoint.foreign import load_foreign_weights
from dino_extend.checkpoint.keys import BODY, is_unused, stored_keys
from dino_extend.checkpoint.reading import read_file
from dino_extend.errors import DinoExtendError
from dino_extend.model import Detector
from dino_extend.model.backbones.foreign import ForeignBackbone

_CONTAINERS = ("state_dict", "model", "model_state_dict")
_FIRST_LAYERS = ("patch_embed.backbone.stem.0.weight", "layer1.0.conv1.weight")
_DETECTION_ONLY = ("out_norm", "learnable_downsample")  # FAN classifiers have neither


def load_backbone(detector: Detector, path: Path) -> list[str]:
    """Returns the parts of the backbone that the file leaves random."""
    if isinstance(detector.backbone, ForeignBackbone):
        load_foreign_weights(detector.backbone, _tensors(path), path)
        return []
    tensors = _from_the_root(_tensors(path), path)
    state, fresh, misfits = detector.backbone.state_dict(), [], []
    for name, own in state.items():
        key = stored_keys(f"backbone.{name}", detector.architecture)[0].removeprefix(BODY)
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
    contents = read_file(path)
    if not isinstance(contents, Mapping):
        return {}
    weights = next((contents[key] for key in _CONTAINERS if isinstance(contents.get(key), Mapping)), contents)
    return {str(key): value for key, value in weights.items() if isinstance(value, Tensor)}


def _from_the_root(tensors: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Keyed from the backbone's own root, whatever wrapped it when it was saved."""
    for prefix in (key.removesuffix(layer) for key in tensors for layer in _FIRST_LAYERS if key.endswith(layer)):
        inside = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        # NVlabs' loader takes XCiT's name for the position code as well.
        return {key.replace("pos_embeder.", "pos_embed."): value for key, value in inside.items()}
    raise DinoExtendError(
        f"{path} holds no hybrid FAN or ResNet weights. Point model.pretrained_backbone_path at a file that does."
    )
