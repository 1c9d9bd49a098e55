"""Dotted keys: which there are, what they hold, and which tasks read them."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from dino_extend.spec.base import Section
from dino_extend.spec.experiment import Spec

_TRAINING = ("train", "validate", "tune", "preview")
_SCORING = ("evaluate", "compare", "verify")

# The first entry that holds a key decides. Every task reads a key that none holds.
_READERS = {
    "results_dir": (*_SCORING, "train", "tune", "preview", "inference", "export", "gen_trt_engine"),
    "train.results_dir": ("train",),
    "train": (*_TRAINING, "view"),
    "tune": ("tune",),
    "model.pretrained_backbone_path": _TRAINING,
    "dataset.train_data_sources": (*_TRAINING, "view"),
    "dataset.val_data_sources": (*_TRAINING, "view"),
    "dataset.augmentation.transforms": _TRAINING,
    "dataset.test_data_sources": _SCORING,
    "dataset.infer_data_sources": ("inference",),
    "dataset.quant_calibration_data_sources": (),
    "evaluate.checkpoint": ("evaluate",),
    "evaluate.trt_engine": ("evaluate",),
    "evaluate.results_dir": ("evaluate",),
    "evaluate": _SCORING,
    "inference": ("inference",),
    "export": ("export",),
    "gen_trt_engine": ("gen_trt_engine",),
    "distill": (),
    "quantize": (),
}


def _under(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


# Named in one notice when a task that would read them runs.
NO_EFFECT = (
    "model_name",
    "encryption_key",
    "wandb",
    "clearml",
    *_under("model", "clip_max_norm loss_types backbone_names linear_proj_names distillation_loss_coef precise_msda"),
    *_under("dataset", "train_sampler dataset_type contiguous_labels quant_calibration_data_sources"),
    *_under("dataset.augmentation", "fixed_padding pad_size_divisor"),
    *_under("train", "distributed_strategy checkpointer"),
    *_under("train.optim", "monitor_name lr_linear_proj_mult layer_decay_rate"),
    *_under("evaluate", "num_gpus num_nodes"),
    *_under("inference", "num_gpus num_nodes is_internal"),
    *_under("export", "gpu_id verbose serialize_nvdsinfer"),
    *_under("gen_trt_engine", "input_channel input_width input_height opset_version tensorrt.layers_precision"),
    *_under("gen_trt_engine.tensorrt.calibration", "cal_image_dir cal_cache_file cal_batch_size cal_batches"),
)

# Keys of NO_EFFECT whose value false asks for what happens anyway, which is not worth a notice.
QUIET_WHEN_FALSE = ("dataset.augmentation.fixed_padding", "export.verbose", "export.serialize_nvdsinfer")

# Keys that choose a variant of DINO, and the one variant that exists here.
ONLY_VARIANT: dict[str, bool | int | str] = {
    "model.pre_norm": False,
    "model.two_stage_type": "standard",
    "model.decoder_sa_type": "sa",
    "model.embed_init_tgt": True,
    "model.fix_refpoints_hw": -1,
    "model.dilation": False,
}

# The sections of TAO's tasks that have no command here.
OTHER_TASKS = ("distill", "quantize")


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types_in(argument)


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in _types_in(field.annotation):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _fields(inner, f"{prefix}{name}.")


FIELDS = dict(_fields(Spec))
_LEAVES = [*FIELDS, *NO_EFFECT, *ONLY_VARIANT, *OTHER_TASKS]
SECTIONS = {"", *(key[:dot] for key in _LEAVES for dot, letter in enumerate(key) if letter == ".")}
KNOWN = {*_LEAVES, *SECTIONS} - {""}


def join(key: str, step: object) -> str:
    return f"{key}.{step}" if key else str(step)


def without_indices(key: str) -> str:
    """`dataset.val_data_sources.0.json_file` -> `dataset.val_data_sources.json_file`."""
    return re.sub(r"\.\d+(?=\.|$)", "", key)


def is_within(key: str, outer: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


def can_hold(key: str, kind: type) -> bool:
    """Whether `kind` (such as Path, str, list or dict) is part of the key's type."""
    field = FIELDS.get(without_indices(key))
    return field is not None and any(getattr(part, "__origin__", part) is kind for part in _types_in(field.annotation))


def is_read_by(key: str, task: str | None) -> bool:
    return next((task in tasks for outer, tasks in _READERS.items() if is_within(key, outer)), True)


def nearest_key(key: str) -> str | None:
    """The key that was most likely meant: a misspelt neighbour, or the same name in another section."""
    section, _, name = without_indices(key).rpartition(".")
    neighbours = _by_name(known for known in KNOWN if known.rpartition(".")[0] == section)
    below = _by_name(known for known in _LEAVES if is_within(known, section))
    everywhere = _by_name(_LEAVES)
    searches = [(below, 1.0), (neighbours, 0.85), (everywhere, 0.85), (neighbours, 0.5), (everywhere, 0.6)]
    for candidates, cutoff in searches:
        if matches := difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=cutoff):
            return candidates[matches[0]]
    return None


def _by_name(keys: Iterable[str]) -> dict[str, str]:
    """Of several keys with the same last part, the first wins."""
    return {key.rpartition(".")[2].lower(): key for key in reversed(list(keys))}
