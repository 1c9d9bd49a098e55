"""Turns a checkpoint into a detector and back, accounting for every tensor."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dino_extend.backbones.consent import reopen
from dino_extend.checkpoint.architecture import hidden_settings, read_architecture
from dino_extend.checkpoint.foreign import check_unchanged
from dino_extend.checkpoint.keys import QUERIES, is_unused, stored_keys, unused_shapes
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint, new_checkpoint
from dino_extend.checkpoint.surgery import drop_rows
from dino_extend.classes import display_names
from dino_extend.errors import DinoExtendError
from dino_extend.model import Detector
from dino_extend.model.architecture import ForeignShape, ResNetShape
from dino_extend.model.backbones.foreign import ForeignBackbone
from dino_extend.spec import ModelSpec

_SWAPPED_KEYS = ("backbone.", "input_proj.")


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Detector:
    """In fp32, on the CPU and in evaluation mode. A factory or a Keras file is opened only if the spec names it."""
    architecture = read_architecture(checkpoint, model_spec)
    if isinstance(architecture.backbone, ForeignShape):
        backbone = reopen(architecture.backbone, model_spec or ModelSpec(), checkpoint.path)
        architecture = replace(architecture, backbone=backbone)
    with torch.random.fork_rng(devices=[]):  # the starting weights are thrown away, and must not move a seeded run
        detector = Detector(architecture, display_names(checkpoint.metadata.classes))
        if isinstance(detector.backbone, ForeignBackbone):
            check_unchanged(detector.backbone, checkpoint)
    queries = checkpoint.tensors[QUERIES][: architecture.num_queries]  # fewer than stored under model.max_queries
    load_tensors(detector, checkpoint.tensors | {QUERIES: queries}, str(checkpoint.path))
    return detector.eval()


def old_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> Detector:
    """The detector as it was before its untrained rows were added."""
    untrained = checkpoint.metadata.untrained_rows
    return build_detector(drop_rows(checkpoint, untrained) if untrained else checkpoint, model_spec)


def load_tensors(detector: Detector, tensors: Mapping[str, Tensor], source: str) -> None:
    """Fill every weight from a checkpoint's tensors, or raise with all that does not fit."""
    state, problems = {}, []
    unclaimed = {key for key in tensors if not is_unused(key)}
    for name, own in detector.state_dict().items():
        keys = stored_keys(name, detector.architecture)
        unclaimed -= set(keys)
        copies = [tensors[key] for key in keys if key in tensors]
        if not copies and is_unused(keys[0]):
            state[name] = own
        elif not copies:
            problems.append(f"{keys[0]} is missing")
        elif copies[0].shape != own.shape:
            problems.append(f"{keys[0]} has shape {list(copies[0].shape)}, not {list(own.shape)}")
        elif not copies[0].isfinite().all():
            problems.append(f"{keys[0]} holds NaN or infinity")
        elif not all(torch.equal(copies[0], copy) for copy in copies[1:]):
            problems.append(f"{keys[0]} is not shared by the decoder's layers")
        else:
            state[name] = copies[0]
    problems += [f"{key} has no place in the model" for key in sorted(unclaimed)]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise DinoExtendError(
            f"{source} is damaged, or is a variant of DINO that does not run here: {'; '.join(problems[:3])}{more}. "
            "Use a whole checkpoint of the standard two-stage DINO."
        )
    detector.load_state_dict(state)


def checkpoint_of(detector: Detector, like: Checkpoint | None, metadata: Metadata) -> Checkpoint:
    """The detector's present weights, under exactly the keys of the checkpoint that it was built from.

    A backbone that was swapped in has the keys that it would have in a new detector.
    """
    architecture, own = detector.architecture, _own_tensors(detector)
    tensors = {key: tensor for key, tensor in like.tensors.items() if not key.startswith("branches.")} if like else {}
    if like is None or _backbone_shapes(tensors) != _backbone_shapes(own):
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_SWAPPED_KEYS)}
        tensors |= {key: torch.zeros(shape) for key, shape in unused_shapes(architecture).items()}
        has_counters = not isinstance(architecture.backbone, ResNetShape)  # TAO 5's ResNet has no batch counters
        new = (key for key in own if like is None or key.startswith(_SWAPPED_KEYS))
        tensors |= {key: own[key] for key in new if has_counters or not is_unused(key)}
    tensors |= {key: tensor for key, tensor in own.items() if key in tensors or key.startswith("branches.")}
    metadata = replace(
        metadata,
        settings=hidden_settings(architecture),
        branches=tuple(branch.rows for branch in architecture.branches),
        backbone=architecture.backbone if isinstance(architecture.backbone, ForeignShape) else None,
    )
    if like is None:
        return new_checkpoint(tensors, metadata)
    # The rest of the file, such as an EMA copy, describes the weights that these replace.
    return replace(like, path=None, tensors=tensors, metadata=metadata, extras={})


def _own_tensors(detector: Detector) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in detector.state_dict().items():
        tensors |= dict.fromkeys(stored_keys(name, detector.architecture), tensor.to("cpu", copy=True))
    return tensors


def _backbone_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in tensors.items() if key.startswith(_SWAPPED_KEYS) and not is_unused(key)}
