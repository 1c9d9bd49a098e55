"""One layout per model family, and detection of the layout that a file has."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from dino_extend.checkpoint.containers import Container, find_container, surroundings
from dino_extend.checkpoint.layouts.base import Layout, Role
from dino_extend.checkpoint.layouts.mmdetection import MMDetection
from dino_extend.checkpoint.layouts.opaque import OPAQUE_KEY, stored_layout
from dino_extend.checkpoint.layouts.tao import Idea, Tao
from dino_extend.checkpoint.layouts.transformers import (
    CONFIG,
    Transformers,
    check_is_detector,
    family_of,
    settings_in,
    wrapper_prefix,
)
from dino_extend.checkpoint.metadata import METADATA_KEY
from dino_extend.core.classes import MAX_CLASSES
from dino_extend.core.errors import DinoExtendError

TAO = Tao()
FILE_LAYOUTS = (Idea(), TAO, MMDetection())  # IDEA's first: TAO's takes any file with their common keys

__all__ = ["FILE_LAYOUTS", "TAO", "Layout", "Role"]

_SUPPORTED = "give a TAO, IDEA or MMDetection DINO checkpoint, or a folder that transformers saved"
# Part of a key, and what it gives away. Some of these share our families' markers, so they are looked for first.
_OTHER_FAMILIES = {
    "transformer.level_embeds": "a detrex model",
    "enc_score_head.": "an RT-DETR or D-FINE model outside a transformers folder",
    "enc_out_class_embed.0.": "an RF-DETR model outside a transformers folder",
    "fusion_layers.": "a Grounding DINO model",
    "sem_seg_head.": "a segmentation model",
}
_DETECTOR_PARTS = ("class_embed", "bbox", "box_predictor", "roi_head", "cls_logits")


class Weights(NamedTuple):
    layout: Layout
    tensors: dict[str, Tensor]
    prefix: str
    extras: dict[str, Any]


def find_weights(contents: object, path: Path) -> Weights:
    """Split `contents` into one model's weights and the rest."""
    if isinstance(contents, dict) and OPAQUE_KEY in contents:
        opaque = stored_layout(contents, path)
        return Weights(opaque, contents[opaque.weights_key], "", {METADATA_KEY: contents.get(METADATA_KEY)})
    container = find_container(contents, path, _has_marker)
    if container is None:
        what = "no weights" if isinstance(contents, dict) else "a pickled object, not named weights"
        raise DinoExtendError(f"{path} holds {what}: save the model's state_dict().")
    state, extras = container.tensors, surroundings(contents, container)
    if isinstance(extras.get("config"), dict) and "processor" in extras:  # a transformers folder, or our copy of one
        if METADATA_KEY not in extras:  # what we wrote is a detector, whatever config it inherited
            check_is_detector(extras["config"], path, state)
        own = _transformers_layout(state, extras, path)
        return Weights(own, state, "", _with_neighbours(extras, container, set(state), own))
    if (prefix := wrapper_prefix(state)) is not None and not _has_marker(state):
        # As Lightning saves it. The wrapper's own tensors and settings are left behind.
        tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not (path.parent / CONFIG).is_file():
            raise DinoExtendError(
                f"{path} holds transformers weights without their {CONFIG}. Save the config and the image processor "
                f"beside it: call save_pretrained({str(path.parent)!r}) on model.config and on the processor."
            )
        settings = settings_in(path.parent)
        settings["config"].pop(METADATA_KEY, None)  # it describes the model that this one was trained from
        check_is_detector(settings["config"], path, state)
        return Weights(_transformers_layout(tensors, settings, path), tensors, "", settings)
    for clue, family in _OTHER_FAMILIES.items():
        if any(clue in key for key in state):
            raise DinoExtendError(f"{path} is {family}, which is not supported: {_SUPPORTED}.")
    for layout in FILE_LAYOUTS:
        prefix = _find_prefix(state, layout.marker)
        if prefix is None:
            continue
        tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if layout.claims(container.place[-1] if container.place else None, prefix, tensors):
            _check_class_tensors(layout, tensors, path)
            taken = {prefix + key for key in tensors}
            return Weights(layout, tensors, prefix, _with_neighbours(extras, container, taken, layout))
    raise DinoExtendError(f"{path} {_what_it_holds(state)}.")


def _transformers_layout(tensors: dict[str, Tensor], extras: dict[str, Any], path: Path) -> Transformers:
    layout = Transformers(family_of(extras["config"], path), tensors, path)
    _check_class_tensors(layout, tensors, path)
    return layout


def _has_marker(keys: Iterable[str]) -> bool:
    return any(_find_prefix(keys, layout.marker) is not None for layout in FILE_LAYOUTS)


def _find_prefix(keys: Iterable[str], marker: str) -> str | None:
    prefixes = [key.removesuffix(marker) for key in keys if f".{key}".endswith(f".{marker}")]
    return min(prefixes, key=lambda prefix: ("ema" in prefix or "teacher" in prefix, len(prefix)), default=None)


def _with_neighbours(extras: dict[str, Any], container: Container, taken: set[str], layout: Layout) -> dict[str, Any]:
    """The container's entries that are not `taken` go under the weights' key, to be written back beside them."""
    entries = container.entries if container.place else container.tensors
    neighbours = {key: value for key, value in entries.items() if key not in taken}
    extras = {key: value for key, value in extras.items() if key != layout.weights_key}
    return extras | {layout.weights_key: neighbours} if neighbours else extras


def _check_class_tensors(layout: Layout, tensors: dict[str, Tensor], path: Path) -> None:
    roles = {key: role for key in tensors if (role := layout.role_of(key))}
    rows = tensors[layout.head].shape[:1]
    for key, role in roles.items():
        shape = tensors[key].shape
        if len(shape) != (1 if key.endswith("bias") else 2) or (role is not Role.LABEL_TABLE and shape[:1] != rows):
            raise DinoExtendError(
                f"{path} is inconsistent: {key} has the shape {tuple(shape)} and {layout.head} has "
                f"{tuple(tensors[layout.head].shape)}, so go back to the checkpoint that it was edited from."
            )
    if not 0 < (count := layout.count_classes(tensors)) <= MAX_CLASSES:
        raise DinoExtendError(f"{path} has {count:,} class rows, and the limit is 1 to {MAX_CLASSES:,}.")


def _what_it_holds(state: dict[str, Tensor]) -> str:
    if any("class_labels_classifier" in key for key in state):
        return "holds transformers weights without their config.json: give the model's whole folder"
    if any(part in key for key in state for part in _DETECTOR_PARTS):
        return f"is a detector that lacks DINO's class heads or denoising table, which is not supported: {_SUPPORTED}"
    return (
        "holds a backbone or classifier with no detection head: give a whole detector, "
        "or train from this file as model.pretrained_backbone_path"
    )
