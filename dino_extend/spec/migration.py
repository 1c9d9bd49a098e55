"""Pins a stored run or study to the values that it began with, when a later release changes the defaults."""

from collections.abc import Collection, Mapping
from typing import Any

from dino_extend.spec.experiment import Spec
from dino_extend.spec.loading import load_spec
from dino_extend.spec.values import given_value

# Keys that older stored state lacks, each with the value that was in effect before it existed.
FORMER_VALUES: dict[str, Any] = {"dataset.augmentation.plain_share": 0.0}


def former_values(recorded_keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in FORMER_VALUES.items() if key not in recorded_keys}


def left_open(spec: Spec, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose keys the spec does not decide."""
    return {key: value for key, value in values.items() if given_value(spec, key) is None}


def pin(spec: Spec, values: Mapping[str, Any], task: str) -> Spec:
    """The spec with `values` wherever it leaves a key open."""
    overrides = [f"{key}={value}" for key, value in left_open(spec, values).items()]
    return load_spec(spec, overrides, task=task) if overrides else spec
