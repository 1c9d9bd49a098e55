"""The limit on what `${...}` references repeat. Like YAML's aliases, a few lines of them can make gigabytes."""

import re
from collections.abc import Iterator
from typing import Any

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.nesting import MAX_DEPTH, MAX_REPEATED, text_weight, too_deep

Steps = tuple[str, ...]

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([^${}:,\s]+)\s*[,}]")


def check_references(tree: dict[str, Any]) -> None:
    """It follows them as OmegaConf would, and stops at the limit. OmegaConf reports those that are broken."""
    repeated = 0

    def visit(steps: Steps, value: Any, within: tuple[Steps, ...], is_repeat: bool) -> None:
        nonlocal repeated
        repeated += is_repeat * (text_weight(value) if isinstance(value, str) else 1)
        if repeated > MAX_REPEATED:
            raise DinoExtendError(
                f"The ${{...}} references repeat more than {MAX_REPEATED:,} values, which is the limit. "
                f"Use fewer or smaller ones than that to {'.'.join(steps)}."
            )
        if steps in within:
            return
        if len(within) > MAX_DEPTH + 1:
            raise too_deep(f"The chain of references to {'.'.join(steps)}")
        for step, item in _items(value):
            visit((*steps, step), item, (*within, steps), is_repeat)
        for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target = (*(steps[: -len(dots)] if dots else ()), *re.findall(r"[^.[\]]+", key))
            visit(target, _at(tree, target), (*within, steps), True)

    visit((), tree, (), False)


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    pairs = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return ((str(step), item) for step, item in pairs)


def _at(value: Any, steps: Steps) -> Any:
    for step in steps:
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(value) else None
        elif isinstance(value, dict):
            value = value.get(step)
    return value
