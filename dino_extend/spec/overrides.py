"""Hydra-style `key=value` overrides."""

import re
from pathlib import Path
from typing import Any

import yaml

from dino_extend.errors import DinoExtendError
from dino_extend.spec import keys
from dino_extend.spec.paths import anchor, escaped
from dino_extend.spec.reading import parse_yaml
from dino_extend.spec.target import Quoted

# Inside brackets, Hydra takes two things that YAML does not: `{key:value}`, and `${...}` with no quotes.
_TIGHT_KEY = re.compile(r"((?<!\$)[{,]\s*\w(?:[\w ]+|(?!:[/\\]))):(?=\S)")  # C:/ is a drive
_BARE_REFERENCE = re.compile(r"""(?<=[\[,:]) *((?:[^][{},:'"]*\$\{[^}]*\})+[^][{},'"]*)(?=[],}])""")


def apply_override(tree: dict[str, Any], override: str) -> str:
    """Change `tree` in place, and return the dotted key."""
    name, equals, text = override.partition("=")
    key = re.sub(r"\[(\d+)\]", r".\1", name.strip().lstrip("+"))
    if not equals or not all(key.split(".")):
        raise DinoExtendError(f"{override!r} is not an override. Write key=value with no spaces: train.num_epochs=12.")
    value = anchor(_parse_value(key, text.strip()), escaped(Path.cwd()), key)
    _assign(tree, "", key.split("."), value)
    return key


def path_override(key: str, path: str | Path) -> str:
    """The override that sets `key` to a path given as an argument, in which `${...}` is no reference."""
    return f"{key}='{anchor(Path(path), escaped(Path.cwd()))}'"


def merge(old: Any, new: Any) -> Any:
    """Mappings are merged key by key. Anything else is replaced."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: merge(old.get(name), item) for name, item in new.items()}
    return new


def _parse_value(key: str, text: str) -> Any:
    if text.lower() == "null":
        return None
    if text.startswith(("'", '"')) and text[1:].endswith(text[0]):
        return Quoted(text[1:-1])
    if not text.startswith(("[", "{")):
        return text
    spaced = _TIGHT_KEY.sub(r"\1: ", text) if "{" in text else text
    try:
        value, repeats = parse_yaml(_BARE_REFERENCE.sub(r" '\1'", spaced))
    except yaml.YAMLError as error:
        raise DinoExtendError(
            f"{key}: cannot read {text!r}. Write a list as [a,b] and a mapping as {{a: b}}, "
            "and put the whole override in quotes for the shell."
        ) from error
    if repeats:
        raise DinoExtendError(f"{key}: {text!r} repeats a key. Keep one of them.")
    return value


def _assign(node: Any, key: str, steps: list[str], value: Any) -> Any:
    """`node`, which is at `key`, with `value` put at `steps` below it."""
    if not steps:
        return merge(node, value)
    step, *rest = steps
    if step.isdecimal() and (isinstance(node, list) or keys.can_hold(key, list)):
        return _assign_item(node, key, int(step), rest, value)
    if isinstance(node, list) and keys.can_hold(key, list):
        if len(node) > 1:
            raise DinoExtendError(f"{key} has {len(node)} entries. Say which one to change: {key}.0.{step}=...")
        return _assign_item(node, key, 0, steps, value)
    if keys.can_hold(key, dict):
        step, rest = ".".join(steps), []  # a class name may hold dots
    mapping = node if isinstance(node, dict) else {}
    mapping[step] = _assign(mapping.get(step), keys.join(key, step), rest, value)
    return mapping


def _assign_item(node: Any, key: str, index: int, steps: list[str], value: Any) -> Any:
    if isinstance(node, dict) and index == 0:
        return _assign(node, key, steps, value)  # a lone source, written without a dash
    items = node if isinstance(node, list) else [node] if node else []
    if index > len(items):
        raise DinoExtendError(
            f"{key} has no entry {index}: entries count from 0, and the next free one is {len(items)}."
        )
    if index == len(items):
        items.append(None)
    items[index] = _assign(items[index], keys.join(key, index), steps, value)
    return items
