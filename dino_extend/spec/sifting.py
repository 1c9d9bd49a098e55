"""Parts the keys that are fields of the spec from those that are unset, unfilled, unknown or only TAO's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dino_extend.spec import keys
from dino_extend.spec.interpolation import Unfilled
from dino_extend.spec.paths import MISSING, path_problem
from dino_extend.spec.tao_keys import NO_EFFECT, ONLY_VARIANT, QUIET_WHEN_FALSE
from dino_extend.spec.target import Target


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
