"""From a file, a mapping or a spec, and overrides, to a checked spec."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.spec import keys
from dino_extend.spec.conditions import CONDITIONS, unmet_condition
from dino_extend.spec.experiment import Origin, Spec
from dino_extend.spec.interpolation import interpolate
from dino_extend.spec.overrides import apply_override
from dino_extend.spec.paths import MISSING, anchor, escaped
from dino_extend.spec.reading import read_spec_file
from dino_extend.spec.sifting import Sifter
from dino_extend.spec.value_errors import describe_errors
from dino_extend.spec.values import is_set

SpecSource = str | Path | Mapping[str, Any] | Spec

# A key may stay ??? if the other is set.
_REPLACED_BY = {
    "model.pretrained_backbone_path": "train.pretrained_model_path",
    "evaluate.checkpoint": "evaluate.trt_engine",
    "evaluate.trt_engine": "evaluate.checkpoint",
    "inference.checkpoint": "inference.trt_engine",
    "inference.trt_engine": "inference.checkpoint",
}
# TAO's templates leave these ???, and `export` has defaults and arguments for them.
_OPTIONAL_IN_EXPORT = ("results_dir", "export.checkpoint", "export.onnx_file")


def load_spec(source: SpecSource, overrides: Sequence[str] = (), *, task: str | None = None) -> Spec:
    """Read and check an experiment spec.

    Args:
        source: A YAML file, a mapping with the same keys, or a spec. Relative paths start from
            the file's folder; in a mapping, from the working directory.
        overrides: `key=value` changes, as on the command line. Their relative paths start from
            the working directory.
        task: The command that the spec is for, such as `train`. A `???` is an error only in a key
            that this task reads.

    Raises:
        DinoExtendError: Lists every problem found.
    """
    tree, origin, problems = _open(source)
    folder = origin.path.parent if origin.path else Path.cwd()
    tree = anchor(tree, escaped(folder))
    overridden = _apply_overrides(tree, overrides, problems)
    try:
        tree = anchor(interpolate(tree), folder)  # a reference can itself give a relative path
    except DinoExtendError as error:
        raise _refusal(origin.path, [*problems, str(error)]) from error

    sifter = Sifter(problems, _still_unfilled(origin, overridden), list(origin.unused))
    values = sifter.sift(tree) or {}
    problems += [f"{key}: {why}" for key, why in sifter.unfilled.items() if _is_needed(key, why, task, values)]
    try:
        spec = Spec.model_validate(values)
    except ValidationError as error:
        raise _refusal(origin.path, problems + describe_errors(error)) from None
    if problems:
        raise _refusal(origin.path, problems)
    unused, idle = _mention_unused(sifter.unused, task), _mention_idle(spec, origin.idle, task)
    spec._origin = Origin(origin.path, sifter.unfilled, unused, idle)
    return spec


def _open(source: SpecSource) -> tuple[Any, Origin, list[str]]:
    if isinstance(source, Spec):
        return source, source._origin, []
    if isinstance(source, Mapping):
        return source, Origin(), []
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    tree, problems = read_spec_file(path)
    return tree, Origin(path.parent.resolve() / path.name), problems


def _apply_overrides(tree: dict[str, Any], overrides: Sequence[str], problems: list[str]) -> list[str]:
    overridden = []
    for override in [overrides] if isinstance(overrides, str) else overrides:
        try:
            overridden.append(apply_override(tree, override))
        except DinoExtendError as error:
            problems.append(str(error))
    return overridden


def _still_unfilled(origin: Origin, overridden: list[str]) -> dict[str, str]:
    filled = [keys.without_indices(key) for key in overridden]
    return {
        key: why
        for key, why in origin.unfilled.items()
        if not any(keys.is_within(keys.without_indices(key), outer) for outer in filled)
    }


def _is_needed(key: str, why: str, task: str | None, values: dict[str, Any]) -> bool:
    def is_given(other: str) -> bool:
        section, _, name = other.partition(".")
        return isinstance(values.get(section), dict) and name in values[section]

    if task == "validate" and key.startswith(("dataset.test_data_sources", "evaluate.checkpoint")):
        return not is_given("dataset.train_data_sources")  # such a spec is checked as `evaluate` would see it
    if task is None or not keys.is_read_by(key, task):
        return False
    if task == "export" and key in _OPTIONAL_IN_EXPORT and MISSING in why:
        return False
    if key == "results_dir":
        return not is_given(f"{task}.results_dir")
    return not (key in _REPLACED_BY and is_given(_REPLACED_BY[key]))


def _mention_unused(unused: list[str], task: str | None) -> tuple[str, ...]:
    """Give the notice for this task's keys, and return those of other tasks."""
    if mentioned := [key for key in dict.fromkeys(unused) if keys.is_read_by(key, task)]:
        notice(f"These TAO keys have no effect here: {', '.join(mentioned)}.")
    return tuple(key for key in unused if key not in mentioned)


def _mention_idle(spec: Spec, mentioned: tuple[str, ...], task: str | None) -> tuple[str, ...]:
    """Give a notice for each key that is set in vain, and return all that have had one."""
    if not keys.is_read_by("train", task):  # only training has conditions
        return mentioned
    idle = {key: unmet for key in CONDITIONS if is_set(spec, key) and (unmet := unmet_condition(spec, key))}
    for key, condition in idle.items():
        if key not in mentioned:
            notice(f"{key} has no effect: it applies only when {condition}.")
    return tuple(idle)


def _refusal(path: Path | None, problems: list[str]) -> DinoExtendError:
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    heading = f"The spec {path} has {count}:" if path else f"The spec has {count}:"
    return DinoExtendError("\n".join([heading, *(f"  - {problem}" for problem in problems)]))
