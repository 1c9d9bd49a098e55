"""Pins a stored run or study to the values that it began with, when a later release would choose others."""

from collections.abc import Collection, Mapping
from typing import Any

from dino_extend.spec.experiment import Spec
from dino_extend.spec.loading import load_spec
from dino_extend.spec.values import applies, given_value, is_set

MODE_KEY, DEPTH_KEY = "train.retention.mode", "train.retention.branch_depth"
# Among a run's values, but no key: it began before images were grouped and classes were found to be incomplete.
UNGROUPED = "ungrouped"

# Keys that older stored state lacks, each with the value that was in effect before it existed.
FORMER_VALUES: dict[str, Any] = {
    "dataset.augmentation.plain_share": 0.0,
    "train.retention.replay_negatives": False,
    "train.retention.replay_holdout": 0.0,
    "train.retention.distill_weight": 0.0,
    "train.retention.confirm_labels": False,
    "train.retention.cached_views": 0,
    DEPTH_KEY: "decoder",
}


def former_values(recorded_keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in FORMER_VALUES.items() if key not in recorded_keys}


def undecided_values(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose keys the spec does not decide. Retention is never turned off unasked."""
    keys = (key for key in values if key != UNGROUPED)
    open_keys = (key for key in keys if not is_set(spec, key) or given_value(spec, key) in (None, "auto"))
    return {key: values[key] for key in open_keys if (key, values[key]) != (MODE_KEY, "off")}


def pin(spec: Spec, values: Mapping[str, Any], task: str) -> Spec:
    """The spec with `values` wherever it leaves a key open, and where they have an effect."""
    chosen = undecided_values(spec, values)
    if MODE_KEY in chosen:  # first, as it decides which of the others apply
        spec = load_spec(spec, [f"{MODE_KEY}={chosen.pop(MODE_KEY)}"], task=task)
    overrides = [f"{key}={value}" for key, value in chosen.items() if applies(spec, key)]
    return load_spec(spec, overrides, task=task) if overrides else spec
