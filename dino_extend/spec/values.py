"""The value that a dotted key has in effect, whether or not it is set."""

from collections.abc import Callable, Mapping
from typing import Any

from dino_extend.spec.base import Section
from dino_extend.spec.experiment import Spec
from dino_extend.spec.keys import FIELDS

CLASS_HEAD_BOOST = 10.0  # a new row has far to go, and Adam's steps are small
BRANCH_BOOST = 3.0  # a branch has nothing to forget
WARMUP_STEPS = 10
TAO_DROP_PATH = 0.3
PLAIN_SHARE_KEY = "dataset.augmentation.plain_share"  # a stored run or study that lacks it was begun with 0
PLAIN_SHARE = 0.5  # a short run on augmented pictures alone unsettles the boxes of pictures as they come

Values = Spec | Mapping[str, Any]
"""A spec, or checked values by dotted key, where a key that is absent is unset."""


def value_of(values: Values, key: str) -> Any:
    """What is set, else what the other keys imply, else the default. None if it takes more than a spec to tell."""
    value = _given(values, key)
    if value is None and key in IMPLIED:
        return IMPLIED[key](values)
    return FIELDS[key].get_default(call_default_factory=True) if value is None else value


def is_set(spec: Spec, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in (_given(spec, section) if section else spec).model_fields_set


def keeps_old_classes(values: Values) -> bool:
    return bool(value_of(values, "train.pretrained_model_path")) and value_of(values, "train.retention.mode") != "off"


def _given(values: Values, key: str) -> Any:
    if not isinstance(values, Section):
        return values.get(key)
    node: Any = values
    for step in key.split("."):
        node = getattr(node, step, None)
    return node


def _class_head_rate(values: Values) -> float:
    return value_of(values, "train.optim.lr") * (CLASS_HEAD_BOOST if keeps_old_classes(values) else 1.0)


IMPLIED: dict[str, Callable[[Values], Any]] = {
    PLAIN_SHARE_KEY: lambda values: PLAIN_SHARE if keeps_old_classes(values) else 0.0,
    "model.drop_path_rate": lambda values: 0.0 if value_of(values, "train.pretrained_model_path") else TAO_DROP_PATH,
    "train.optim.lr_class_heads": _class_head_rate,
    "train.optim.lr_branch": lambda values: value_of(values, "train.optim.lr") * BRANCH_BOOST,
    "train.optim.warmup_steps": lambda values: WARMUP_STEPS if keeps_old_classes(values) else 0,
    "train.ema.enabled": keeps_old_classes,
    "gen_trt_engine.tensorrt.opt_batch_size": lambda values: value_of(values, "gen_trt_engine.tensorrt.min_batch_size"),
    "gen_trt_engine.tensorrt.max_batch_size": lambda values: value_of(values, "gen_trt_engine.tensorrt.opt_batch_size"),
}
