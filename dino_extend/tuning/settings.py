"""The keys that decide what a trial learns: which they are, and how to read and change them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dino_extend.core.display import quiet
from dino_extend.spec import Spec, keys, load_spec
from dino_extend.spec.overrides import anchor, escaped
from dino_extend.spec.target import Target
from dino_extend.spec.values import CONDITIONS, applies

TRAINING_SECTIONS = ("model", "dataset", "train")

# A study knows its starting model and its data by their contents, so that the files may move.
_INPUTS = (
    *(
        "train.pretrained_model_path",
        "model.pretrained_backbone_path",
        "model.classes",
        "model.add_classes",
        "train.add_ons",
        "dataset.num_classes",
    ),
    *(f"dataset.{role}_data_sources" for role in ("train", "val", "test", "infer")),
    *("dataset.class_aliases", "dataset.ignore_classes", "dataset.eval_class_ids"),
)
# These leave the result as it is, so each worker may have its own.
_LOGISTICS = (
    *("train.results_dir", "train.resume_training_checkpoint_path", "train.is_dry_run", "train.loggers"),
    *("train.checkpoint_interval", "train.checkpoint_interval_unit", "train.keep_checkpoints"),
    *("train.num_gpus", "train.gpu_ids", "train.num_nodes", "train.cudnn", "train.activation_checkpoint"),
    *("train.retention.write_labels", "train.retention.cache_dir"),
    *("train.compile", "dataset.workers", "dataset.pin_memory"),
)
_LEAVES = [key for key in keys.FIELDS if key not in keys.SECTIONS or keys.can_hold(key, list)]
_FIELDS = [
    key for key in _LEAVES if key.partition(".")[0] in TRAINING_SECTIONS and key.rpartition(".")[0] not in _LEAVES
]
SETTINGS = [key for key in _FIELDS if not any(keys.is_within(key, outer) for outer in (*_INPUTS, *_LOGISTICS))]


def setting_of(key: str) -> str | None:
    """The setting that `key` is or lies in, as one class's threshold or a transform's argument does."""
    holders = (name for name in SETTINGS if keys.can_hold(name, dict) or keys.can_hold(name, Target))
    return key if key in SETTINGS else next((name for name in holders if keys.is_within(key, name)), None)


def given_values(spec: Spec) -> dict[str, Any]:
    """What the spec sets, by dotted key."""
    tree = spec.model_dump(exclude_unset=True)
    return {key: value for key in _FIELDS if (value := read(tree, key)) is not None}


def read(tree: Any, key: str) -> Any:
    """The value at `key` in a dumped spec, or None."""
    for step in _steps(key):
        tree = _child(tree, step)
    return tree


def label(value: Any) -> str:
    """As one would write it in a spec."""
    return str(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def with_values(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """A spec that only trains, with these values. Keys that they leave without effect are dropped."""
    folder = escaped(spec.path.parent if spec.path else Path.cwd())
    tree = {name: section for name, section in anchor(spec, folder).items() if name in TRAINING_SECTIONS}
    for key, value in {"train.results_dir": None, **values}.items():
        _put(tree, _steps(key), anchor(value, folder, key))
    with quiet():
        changed = load_spec(tree)
        for key in CONDITIONS:
            if not applies(changed, key):
                _put(tree, _steps(key), None)
        return load_spec(tree)


def _steps(key: str) -> list[str]:
    setting = setting_of(key)
    if setting and setting != key and not keys.can_hold(setting, Target):
        return [*setting.split("."), key.removeprefix(f"{setting}.")]  # a class name may hold dots
    return key.split(".")


def _child(node: Any, step: str) -> Any:
    if isinstance(node, list):
        return node[int(step)] if step.isdecimal() and int(step) < len(node) else None
    return node.get(step) if isinstance(node, dict) else None


def _put(node: Any, steps: list[str], value: Any) -> None:
    *outer, last = steps
    for step in outer:
        node = node[int(step)] if isinstance(node, list) else node.setdefault(step, {})
    node[int(last) if isinstance(node, list) else last] = value
