"""Hydra-style `key=value` overrides, relative paths and `${...}` interpolation."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.nesting import MAX_DEPTH, too_deep
from dino_extend.spec import keys
from dino_extend.spec.base import Section, is_class_file, is_hub_id
from dino_extend.spec.dataset import with_named_samples
from dino_extend.spec.experiment import Spec
from dino_extend.spec.references import check_references
from dino_extend.spec.target import TARGET_KEY, Quoted, Target, anchor_backbone, anchor_target
from dino_extend.spec.yaml_io import escape, is_escaped_path, parse_yaml

MISSING = "???"

# Inside brackets, Hydra takes two things that YAML does not: `{key:value}`, and `${...}` with no quotes.
_TIGHT_KEY = re.compile(r"((?<!\$)[{,]\s*\w(?:[\w ]+|(?!:[/\\]))):(?=\S)")  # C:/ is a drive
_BARE_REFERENCE = re.compile(r"""(?<=[\[,:]) *((?:[^][{},:'"]*\$\{[^}]*\})+[^][{},'"]*)(?=[],}])""")


def anchor(value: Any, folder: Path, key: str = "") -> Any:
    """A copy of `value` in plain dictionaries and lists, whose relative paths start from `folder`."""
    if key.count(".") > MAX_DEPTH:  # as in a mapping from Python that holds itself
        raise too_deep(f"{key[:40]}...")
    value = with_named_samples(value)
    if isinstance(value, Section | Target):
        value = escape(value.model_dump(exclude_unset=True))  # its references are already resolved
    if isinstance(value, Mapping):
        return {str(name): anchor(item, folder, keys.join(key, name)) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [anchor(item, folder, keys.join(key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike) and not _is_hub_model(os.fspath(value), folder, key):
        return str(folder / escape(os.path.expanduser(value)))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if isinstance(value, os.PathLike):
        return Path(value).as_posix()
    if not isinstance(value, str) or is_escaped_path(value):
        return value
    if key.endswith(f".{TARGET_KEY}"):
        return anchor_target(value, folder)
    if key in ("model.backbone", "model.old_backbone"):
        return anchor_backbone(value, folder)
    return _anchor_text(value, folder, key) if keys.can_hold(key, Path) else value


def escaped(folder: Path) -> Path:
    """`folder`, to anchor values that are still to be interpolated."""
    return Path(escape(str(folder)))


def path_problem(text: str) -> str | None:
    """Why `text` cannot be a path on this machine."""
    if any(letter < " " or letter in "\x85\u2028\u2029" for letter in text):
        return (
            f"{text!r} holds a control character. In double quotes a backslash starts an escape; "
            "use single quotes or forward slashes."
        )
    if _is_on_windows_drive(text) and os.name != "nt":
        return f"{text} is on a Windows drive. Give the path on this machine, or one relative to the spec."
    return None


def _anchor_text(text: str, folder: Path, key: str) -> str:
    path = os.path.expanduser(text.strip(" ").replace("\\", "/"))  # noqa: PTH111
    if path in ("", MISSING) or path.startswith("${") or _is_on_windows_drive(path):
        return path
    may_be_names, is_list_item = keys.can_hold(key, str), key.rpartition(".")[2].isdigit()
    if may_be_names and (is_list_item or not is_class_file(path, folder)):
        return text
    return path if _is_hub_model(path, folder, key) else str(folder / path)


def _is_hub_model(path: str, folder: Path, key: str) -> bool:
    models = r"pretrained_model_path|checkpoint|add_ons(\.\d+)?|teacher_add_on|fast_backbone|encoders\.\w+"
    return bool(re.search(rf"\.({models})$", key)) and is_hub_id(path, folder)


def _is_on_windows_drive(text: str) -> bool:
    path = PureWindowsPath(text)
    return path.drive.endswith(":") and bool(path.root)


def apply_override(tree: dict[str, Any], override: str) -> str:
    """Change `tree` in place, and return the dotted key."""
    name, equals, text = str(override).partition("=")
    key = re.sub(r"\[(\d+)\]", r".\1", name.strip().lstrip("+"))
    if not equals or not all(key.split(".")):
        raise DinoExtendError(f"{override!r} is not an override. Write key=value with no spaces: train.num_epochs=12.")
    value = anchor(_parse_value(key, text.strip()), escaped(Path.cwd()), key)
    _assign(tree, "", key.split("."), value)
    return key


def path_override(key: str, path: str | Path) -> str:
    """The override that sets `key` to a path given as an argument, in which `${...}` is no reference."""
    return f"{key}='{anchor(Path(path), escaped(Path.cwd()), key)}'"


def with_paths(overrides: Sequence[str], key: str, paths: Sequence[Path]) -> list[str]:
    """`overrides`, and then those that set the list `key` to paths given as arguments, if there are any."""
    listed = [f"{key}=[]", *(path_override(f"{key}.{index}", path) for index, path in enumerate(paths))]
    return [*([overrides] if isinstance(overrides, str) else overrides), *(listed if paths else ())]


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
        value, repeats = parse_yaml(_BARE_REFERENCE.sub(r" '\1'", spaced), key)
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


@dataclass(frozen=True)
class Unfilled:
    """Placeholder for a value that could not be resolved. It is an error only for a task that reads the key."""

    reason: str


def interpolate(tree: dict[str, Any]) -> dict[str, Any]:
    """A copy of `tree` with its references resolved. They may point at keys left at their defaults."""
    check_references(tree)
    defaults = escape(Spec().model_dump(mode="json", exclude_none=True))
    try:
        config = OmegaConf.create(merge(defaults, _without_unset(tree)), flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        raise DinoExtendError(
            f"{error.full_key} holds a broken reference. Write one as ${{results_dir}} or ${{oc.env:NAME}}."
        ) from error
    return _resolve(tree, config, ())


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_unset(item) for name, item in value.items() if item is not None and item != ""}
    return value


def _resolve(value: Any, config: Any, steps: tuple[str | int, ...]) -> Any:
    if isinstance(value, dict):
        return {name: _resolve(item, config, (*steps, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item, config, (*steps, index)) for index, item in enumerate(value)]
    if not (isinstance(value, str) and "${" in value):
        return value
    try:
        for step in steps:
            config = config[step]
        return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
    except InterpolationToMissingValueError:
        return Unfilled(f"{value} refers to a key that is still ???. Give that key a value.")
    except OmegaConfBaseException as error:
        return Unfilled(f"cannot resolve {value}: {str(error).splitlines()[0]}.")
