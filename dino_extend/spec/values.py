"""The value that a dotted key has in effect, whether or not it is set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dino_extend.spec.base import Section
from dino_extend.spec.experiment import Spec
from dino_extend.spec.keys import FIELDS, is_within

CLASS_HEAD_BOOST = 10.0  # a new class's weights must move far, and Adam's steps are small
BRANCH_BOOST = 3.0  # an add-on has nothing to forget
WARMUP_STEPS = 10
CACHED_VIEWS = 2
TAO_DROP_PATH = 0.3
PLAIN_SHARE = 0.5  # a short run on augmented images alone degrades the boxes on unaugmented ones

Values = Spec | Mapping[str, Any]  # a spec, or checked values by dotted key, where an absent key is unset


def value_of(values: Values, key: str) -> Any:
    """The set value, else the one that other keys imply, else the default. None if the spec alone cannot decide."""
    value = given_value(values, key)
    if value is None and key in IMPLIED:
        return IMPLIED[key](values)
    return FIELDS[key].get_default(call_default_factory=True) if value is None else value


def is_set(spec: Spec, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name in (given_value(spec, section) if section else spec).model_fields_set


def keeps_old_classes(values: Values) -> bool:
    return bool(value_of(values, "train.pretrained_model_path")) and value_of(values, "train.retention.mode") != "off"


def given_value(values: Values, key: str) -> Any:
    if not isinstance(values, Section):
        return values.get(key)
    node: Any = values
    for step in key.split("."):
        node = getattr(node, step, None)
    return node


def _class_head_lr(values: Values) -> float:
    return value_of(values, "train.optim.lr") * (CLASS_HEAD_BOOST if keeps_old_classes(values) else 1.0)


def _cached_views(values: Values) -> int:
    """Fixed views would defeat these keys. With a fixed crop, parts of an image would never be seen."""
    keys = ("transforms", "plain_share", "fixed_random_crop")
    chosen = (given_value(values, f"dataset.augmentation.{key}") for key in keys)
    return CACHED_VIEWS if all(value in (None, []) for value in chosen) else 0


IMPLIED: dict[str, Callable[[Values], Any]] = {
    "dataset.augmentation.plain_share": lambda values: PLAIN_SHARE if keeps_old_classes(values) else 0.0,
    "model.drop_path_rate": lambda values: 0.0 if value_of(values, "train.pretrained_model_path") else TAO_DROP_PATH,
    "train.optim.lr_class_heads": _class_head_lr,
    "train.optim.lr_branch": lambda values: value_of(values, "train.optim.lr") * BRANCH_BOOST,
    "train.optim.warmup_steps": lambda values: WARMUP_STEPS if keeps_old_classes(values) else 0,
    "train.retention.cached_views": _cached_views,
    "train.ema.enabled": keeps_old_classes,
    "gen_trt_engine.tensorrt.opt_batch_size": lambda values: value_of(values, "gen_trt_engine.tensorrt.min_batch_size"),
    "gen_trt_engine.tensorrt.max_batch_size": lambda values: value_of(values, "gen_trt_engine.tensorrt.opt_batch_size"),
}


@dataclass(frozen=True)
class Condition:
    """Holds if `key` has one of `choices` or, where there are none, any value."""

    key: str
    choices: tuple[str | bool, ...] = ()
    scope: "Condition | None" = None  # where this does not hold, nothing is required

    def holds(self, values: Values) -> bool:
        if self.scope and not self.scope.holds(values):
            return True
        value = value_of(values, self.key)
        return value in self.choices if self.choices else value is not None

    def __str__(self) -> str:
        text = f"{self.key} is {' or '.join(map(as_typed, self.choices)) or 'set'}"
        return f"{text} (if {self.scope})" if self.scope else text


def as_typed(choice: object) -> str:
    return str(choice).lower() if isinstance(choice, bool) else str(choice)


def _schedule(*names: str) -> Condition:
    return Condition("train.optim.lr_scheduler", names)


def _mode(*names: str) -> Condition:
    """`auto` may turn out to be either of the modes that keep the old classes."""
    return Condition("train.retention.mode", ("auto", *names))


_TEACHER = Condition("train.pretrained_model_path")
_AVERAGING = Condition("train.ema.enabled", (True,))
_STOPPING = Condition("train.early_stopping.patience")
_DENOISING = Condition("model.use_dn", (True,))
_RECIPE = Condition("dataset.augmentation.built_in", (True,))
_ACCURATE = Condition("train.retention.add_on", ("accurate",))
_OWN_BACKBONE = Condition(
    "train.retention.branch_depth", ("backbone",), scope=Condition("train.retention.mode", ("exact",))
)

# A key, and any key below it, applies if all of its conditions hold.
CONDITIONS: dict[str, tuple[Condition, ...]] = {
    "model.class_prompts": (_ACCURATE,),
    "model.dn_number": (_DENOISING,),
    "model.dn_box_noise_scale": (_DENOISING,),
    "model.dn_label_noise_ratio": (_DENOISING,),
    "dataset.augmentation.plain_share": (_RECIPE,),
    "dataset.augmentation.scales": (_RECIPE,),
    "dataset.augmentation.train_random_resize": (_RECIPE,),
    "dataset.augmentation.train_random_crop_min": (_RECIPE,),
    "dataset.augmentation.train_random_crop_max": (_RECIPE,),
    "dataset.augmentation.fixed_random_crop": (_RECIPE,),
    "dataset.augmentation.horizontal_flip_prob": (_RECIPE,),
    "train.optim.lr_backbone": (Condition("model.train_backbone", (True,)), _OWN_BACKBONE),
    "train.optim.lr_branch": (_mode("exact"),),
    "train.optim.momentum": (Condition("train.optim.optimizer", ("SGD",)),),
    "train.optim.lr_steps": (_schedule("MultiStep"),),
    "train.optim.lr_step_size": (_schedule("StepLR"),),
    "train.optim.lr_decay": (_schedule("MultiStep", "StepLR"),),
    "train.folds": (_mode("exact"),),
    "train.ema.decay": (_AVERAGING,),
    "train.early_stopping.monitor": (_STOPPING,),
    "train.early_stopping.min_delta": (_STOPPING,),
    "train.retention.thresholds": (_mode("distill"), _TEACHER),
    "train.retention.old_weight_share": (_mode("distill"), _TEACHER, _AVERAGING),
    "train.retention.replay_negatives": (_mode("distill", "exact"), _TEACHER),
    "train.retention.replay_holdout": (_mode("distill", "exact"), _TEACHER),
    "train.retention.distill_weight": (_mode("distill"), _TEACHER),
    "train.retention.confirm_labels": (_mode("distill"), _TEACHER),
    "train.retention.add_on": (_mode("exact"),),
    "train.retention.teacher_add_on": (_mode("exact"),),
    "train.retention.encoders": (_ACCURATE,),
    "train.retention.fast_backbone": (_mode("exact"), Condition("train.retention.add_on", ("fast",))),
    "train.retention.branch_depth": (_mode("exact"), Condition("train.retention.add_on", ("fast",))),
    "train.retention.cached_views": (_mode("exact"),),
    "train.retention.write_labels": (_mode("distill"), _TEACHER),
}


def conditions_of(key: str) -> list[Condition]:
    return [condition for outer, conditions in CONDITIONS.items() if is_within(key, outer) for condition in conditions]


def unmet_condition(values: Values, key: str) -> Condition | None:
    return next((condition for condition in conditions_of(key) if not condition.holds(values)), None)


def applies(values: Values, key: str) -> bool:
    """Whether `key` has an effect, given a spec or a mapping of dotted keys to values."""
    return unmet_condition(values, key) is None
