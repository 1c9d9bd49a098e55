"""Turns a transformers checkpoint into a detector and back. That library converts the keys, both ways."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dino_extend.checkpoint.architecture import transformers_architecture
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import display_names, short_list
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.models.backbones.trust import swaps
from dino_extend.models.transformers.detector import TransformersDetector
from dino_extend.models.transformers.families import TransformersArchitecture
from dino_extend.spec import ModelSpec

# With these, a config could have transformers fetch code or other weights, or compute differently.
_LEFT_OUT = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "dtype")
# Anchors and positional encodings are then computed for each input, and not for one size.
_FIXED_SIZES = ("anchor_image_size", "eval_size")
_CONSTANTS = ("decoder.up", "decoder.reg_scale")  # D-FINE's, which `from_pretrained` makes trainable
# Not aux_loss: turning it on changes what DETR's decoder computes.
_USED_KEYS = (
    "classes",
    "add_classes",
    "class_parents",
    "class_replaces",
    "num_select",
    "train_backbone",
    "dropout_ratio",
)
PARTS = "backbone, model.encoder and model.decoder"


def is_in_part(detector: TransformersDetector, name: str, part: str) -> bool:
    return name.startswith("backbone.") if part == "backbone" else f".{part}." in f".{name}."


def read_architecture(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> TransformersArchitecture:
    if model_spec and (model_spec.max_queries or swaps(None, model_spec)):
        key = "max_queries" if model_spec.max_queries else "backbone"
        raise DinoExtendError(
            f"model.{key} is {getattr(model_spec, key)}, but only a DINO can be changed so, and {checkpoint.path} is "
            f"a {checkpoint.layout.title}. Remove that key."
        )
    return transformers_architecture(checkpoint)


def contradictions(checkpoint: Checkpoint, model_spec: ModelSpec) -> list[str]:
    keys = [f"model.{key}" for key in ModelSpec.model_fields if key in model_spec.model_fields_set - set(_USED_KEYS)]
    reason = f"the config of {checkpoint.path} sets its architecture and its loss"
    return [f"These keys have no effect, as {reason}: {', '.join(keys)}."] if keys else []


def build_detector(checkpoint: Checkpoint, model_spec: ModelSpec | None = None) -> TransformersDetector:
    architecture, classes = read_architecture(checkpoint, model_spec), display_names(checkpoint.metadata.classes)
    return _build(architecture, classes, checkpoint.tensors, str(checkpoint.path))


def load_tensors(detector: TransformersDetector, tensors: Mapping[str, Tensor], source: str) -> None:
    detector.load_state_dict(_build(detector.architecture, detector.classes, tensors, source).state_dict())


def checkpoint_of(
    detector: TransformersDetector, like: Checkpoint, metadata: Metadata, weights: Mapping[str, Tensor] | None = None
) -> Checkpoint:
    revert = require("transformers.core_model_loading").revert_weight_conversion
    own = revert(detector.transformer, detector.model_state(weights or detector.state_dict()))
    stored = {tensor.data_ptr() for key, tensor in own.items() if key in like.tensors}
    # Of tied tensors, those that the source held.
    own = {key: tensor for key, tensor in own.items() if key in like.tensors or tensor.data_ptr() not in stored}
    tensors = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
    return replace(frozen_checkpoint_of(detector, like, metadata), tensors=tensors)


def frozen_checkpoint_of(detector: TransformersDetector, like: Checkpoint, metadata: Metadata) -> Checkpoint:
    """For a detector that has not changed since it was built from `like`."""
    return replace(
        like, path=None, metadata=metadata, extras={key: like.extras[key] for key in ("config", "processor")}
    )


def _build(
    architecture: TransformersArchitecture, classes: Sequence[str], tensors: Mapping[str, Tensor], source: str
) -> TransformersDetector:
    library = require("transformers")
    model_class = getattr(library, architecture.family.model_class)
    damaged = f"{source} is damaged, or is a variant of {architecture.family.title} that does not run here"
    if broken := [key for key, tensor in tensors.items() if tensor.isnan().any()]:
        raise DinoExtendError(f"{damaged}: {broken[0]} holds NaN. Use an earlier checkpoint.")
    # Copies, since the model would share their memory, and training would then change the teacher.
    own = {key: tensor.clone() for key, tensor in tensors.items()}
    with torch.random.fork_rng(devices=[]), _quiet(library):
        try:
            config = model_class.config_class.from_dict(_settings(architecture))
            model, loading = model_class.from_pretrained(
                None,
                config=config,
                state_dict=own,
                dtype=torch.float32,
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except Exception as error:  # a config can make the library raise anything
            cause = str(error).strip().partition("\n")[0][:300]
            raise DinoExtendError(
                f"{damaged}: {cause} Save it again with transformers {library.__version__}."
            ) from error
        if lacking := sorted([*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]):
            raise DinoExtendError(f"{damaged}: it lacks, or has another shape for, {short_list(lacking, 3)}.")
        for name, weight in model.named_parameters():
            weight.requires_grad &= not name.endswith(_CONSTANTS)
    return TransformersDetector(architecture, classes, model).eval()


def _settings(architecture: TransformersArchitecture) -> dict[str, Any]:
    def usable(section: dict[str, Any]) -> dict[str, Any]:
        kept = {
            key: deepcopy(value)
            for key, value in section.items()
            if not key.removesuffix("_internal").endswith(_LEFT_OUT)
        }
        return {key: usable(value) if isinstance(value, dict) else value for key, value in kept.items()}

    settings = {key: value for key, value in usable(architecture.config).items() if key not in _FIXED_SIZES}
    if settings.get("use_timm_backbone") and settings.get("backbone_kwargs") and not settings.get("backbone_config"):
        # transformers would ask the hub whether the name is one of its own.
        name, arguments = settings.pop("backbone", None) or "resnet50", settings.pop("backbone_kwargs")
        arguments["num_channels"] = arguments.pop("in_chans", 3)
        settings["backbone_config"] = {"model_type": "timm_backbone", "backbone": name, **arguments}
    backbone = settings.get("backbone_config") or {}
    if architecture.family.fixed_queries and backbone.get("model_type") == "resnet" and "depths" in backbone:
        # The model reads only the last map, and an add-on the finer ones too.
        last = max(backbone.get("out_indices") or [len(backbone["depths"])]) % (len(backbone["depths"]) + 1)
        backbone |= {"out_features": None, "out_indices": list(range(1, last + 1))}
    return settings | {"num_labels": architecture.num_classes, "return_dict": True, "disable_custom_kernels": True}


@contextmanager
def _quiet(library: Any) -> Iterator[None]:
    """Its loading report and progress bar would come several times in a run."""
    logging = library.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
