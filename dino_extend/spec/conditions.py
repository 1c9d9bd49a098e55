"""The keys that have an effect only under some optimiser, schedule or mode.

The reference page, the notice about keys with no effect and `tune`'s search space all come from this table.
"""

from dataclasses import dataclass

from dino_extend.spec.keys import is_within
from dino_extend.spec.values import Values, value_of


@dataclass(frozen=True)
class Condition:
    """Holds if `key` has one of `choices` or, where there are none, any value."""

    key: str
    choices: tuple[str | bool, ...] = ()

    def holds(self, values: Values) -> bool:
        value = value_of(values, self.key)
        return value in self.choices if self.choices else value is not None

    def __str__(self) -> str:
        return f"{self.key} is {' or '.join(map(as_typed, self.choices)) or 'set'}"


def as_typed(choice: object) -> str:
    return str(choice).lower() if isinstance(choice, bool) else str(choice)


def _schedule(*names: str) -> Condition:
    return Condition("train.optim.lr_scheduler", names)


def _mode(*names: str) -> Condition:
    return Condition("train.retention.mode", names)


_OLD_MODEL = Condition("train.pretrained_model_path")
_AVERAGING = Condition("train.ema.enabled", (True,))
_STOPPING = Condition("train.early_stopping.patience")
_DENOISING = Condition("model.use_dn", (True,))
_RECIPE = Condition("dataset.augmentation.built_in", (True,))

# A key, and any key below it, applies if all of its conditions hold.
CONDITIONS: dict[str, tuple[Condition, ...]] = {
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
    "train.optim.lr_backbone": (_mode("distill", "off"), Condition("model.train_backbone", (True,))),
    "train.optim.lr_branch": (_mode("exact"),),
    "train.optim.momentum": (Condition("train.optim.optimizer", ("SGD",)),),
    "train.optim.lr_steps": (_schedule("MultiStep"),),
    "train.optim.lr_step_size": (_schedule("StepLR"),),
    "train.optim.lr_decay": (_schedule("MultiStep", "StepLR"),),
    "train.ema.decay": (_AVERAGING,),
    "train.early_stopping.monitor": (_STOPPING,),
    "train.early_stopping.min_delta": (_STOPPING,),
    "train.retention.thresholds": (_mode("distill"), _OLD_MODEL),
    "train.retention.old_weight_share": (_mode("distill"), _OLD_MODEL, _AVERAGING),
    "train.retention.refit": (_mode("distill", "exact"), _OLD_MODEL),
    "train.retention.write_labels": (_mode("distill"), _OLD_MODEL),
}


def conditions_of(key: str) -> list[Condition]:
    return [condition for outer, conditions in CONDITIONS.items() if is_within(key, outer) for condition in conditions]


def unmet_condition(values: Values, key: str) -> Condition | None:
    return next((condition for condition in conditions_of(key) if not condition.holds(values)), None)


def applies(values: Values, key: str) -> bool:
    """Whether `key` has an effect, given a spec or a mapping of dotted keys to values."""
    return unmet_condition(values, key) is None
