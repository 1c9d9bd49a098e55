"""From a file, a mapping or a spec, and overrides, to a checked spec."""

import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec import keys
from dino_extend.spec.experiment import Origin, Spec
from dino_extend.spec.keys import NO_EFFECT, ONLY_VARIANT, QUIET_WHEN_FALSE
from dino_extend.spec.overrides import MISSING, Unfilled, anchor, apply_override, escaped, interpolate, path_problem
from dino_extend.spec.target import Target
from dino_extend.spec.values import CONDITIONS, is_set, unmet_condition
from dino_extend.spec.yaml_io import read_spec_file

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


_EXPECTED = {
    "int_parsing": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
    "path_type": "should be one path",
    "string_type": "should be text",
    "model_type": "should be a section of indented `key: value` lines",
    "dict_type": "should be a mapping of `name: value` lines",
}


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
    """Give a notice for each key that is set but does not apply, and return all that have had one."""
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


@dataclass
class Sifter:
    """`sift` returns what is left to validate, or None; the fields collect what it took out."""

    problems: list[str] = field(default_factory=list)
    unfilled: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    def sift(self, value: Any, key: str = "") -> Any:
        name = keys.without_indices(key)
        if value is None or value == "":
            return None
        if name in keys.SECTIONS and isinstance(value, dict):
            return self._section(value, key)
        if name not in keys.FIELDS:
            self._check_tao_key(value, key)
            return None
        if reason := _why_unfilled(value, key):
            self.unfilled[key] = reason
            return None
        if isinstance(value, list) and value:
            return self._list(value, key)
        if isinstance(value, dict) and keys.can_hold(key, Target):
            gaps = [self._is_unfilled(item, inner) for inner, item in _leaves(value, key)]
            return None if any(gaps) else value
        if isinstance(value, dict) and keys.can_hold(key, dict):
            return {name: item for name, item in value.items() if not self._is_unfilled(item, keys.join(key, name))}
        return value

    def _section(self, section: dict[str, Any], key: str) -> dict[str, Any] | None:
        kept = {}
        for name, value in section.items():
            inner = keys.join(key, name)
            if "." in name or keys.join(keys.without_indices(key), name) not in keys.KNOWN:
                self.problems.append(_unknown_key(inner, name))
            elif (sifted := self.sift(value, inner)) is not None:
                kept[name] = sifted
        is_unfinished_source = keys.can_hold(key, list) and any(keys.is_within(inner, key) for inner in self.unfilled)
        return kept if kept and not is_unfinished_source else None

    def _list(self, items: list[Any], key: str) -> list[Any] | None:
        # TAO writes [''] for an unset list. A gap among other entries would move the class names after it.
        if items != [""] and (gaps := [index for index, item in enumerate(items) if item in (None, "")]):
            self.problems.append(f"{key}: entry {gaps[0]} is empty or null. Remove it, or quote a name.")
        sifted = [self.sift(item, keys.join(key, index)) for index, item in enumerate(items)]
        return [item for item in sifted if item is not None] or None

    def _is_unfilled(self, value: Any, key: str) -> bool:
        if reason := _why_unfilled(value, key):
            self.unfilled[key] = reason
        return reason is not None

    def _check_tao_key(self, value: Any, key: str) -> None:
        if value == MISSING or isinstance(value, Unfilled):
            return
        if key in ONLY_VARIANT and not _means(value, ONLY_VARIANT[key]):
            self.problems.append(
                f"{key}: {value} selects a variant of DINO that dino-extend does not have. "
                f"Only {str(ONLY_VARIANT[key]).lower()} works; use TAO for a model that was trained otherwise."
            )
        elif key in NO_EFFECT and not (key in QUIET_WHEN_FALSE and _means(value, False)):
            self.unused.append(key)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, keys.join(key, step))
    else:
        yield key, value


def _why_unfilled(value: Any, key: str) -> str | None:
    if isinstance(value, Unfilled):
        return value.reason
    if value == MISSING:
        return f"still ???. Give it a value in the spec, or add {key}=... to the command."
    return path_problem(value) if isinstance(value, str) and keys.can_hold(key, Path) else None


def _means(value: Any, wanted: object) -> bool:
    with suppress(ValidationError):
        return TypeAdapter(type(wanted)).validate_python(value) == wanted
    return False


def _unknown_key(key: str, name: str) -> str:
    if "." in name:
        return f"{name} is not a key. In a spec, write each part of a dotted key on its own, indented line."
    if any(letter.isspace() and letter != " " for letter in name):
        return f"{key!r} is not a key: it holds a non-breaking or other special space. Retype it with plain spaces."
    nearest = keys.nearest_key(key)
    return f"{key} is not a key. " + (f"Did you mean {nearest}?" if nearest else "Remove it.")


def describe_errors(error: ValidationError) -> list[str]:
    """One line for each wrong value."""
    by_key: dict[str, str] = {}
    for details in error.errors():
        key = _key_of(details)
        by_key.setdefault(key, f"{key}: {_explain(details)}")
    return list(by_key.values())


def _key_of(details: ErrorDetails) -> str:
    key = ""
    for step in details["loc"]:
        inner = keys.join(key, step)
        if keys.without_indices(inner) not in keys.FIELDS and not keys.can_hold(key, dict):
            break  # what follows names a member of a union
        key = inner
    return key


def _explain(details: ErrorDetails) -> str:
    kind, value = details["type"], details["input"]
    if kind == "missing":
        return "needs a value."
    if kind == "value_error":
        return f"{details['msg'].removeprefix('Value error, ')}."
    if value is None:
        return "has no value. Put one that starts with #, or a name such as null, in quotes."
    expected = _EXPECTED.get(kind) or re.sub(r"^\w+ | after validation.*", "", details["msg"])
    hint = " Write decimals with a point." if kind == "float_parsing" and "," in value else ""
    return f"{expected}, but is {reprlib.repr(value)}.{hint}"
