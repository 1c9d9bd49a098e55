"""Relative paths start from where they were written: the spec's folder, or the working directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from dino_extend.spec import keys
from dino_extend.spec.backbone_names import anchor_backbone
from dino_extend.spec.base import Section, is_class_file
from dino_extend.spec.escaping import escape, is_escaped_path
from dino_extend.spec.sources import with_named_samples
from dino_extend.spec.target import TARGET_KEY, Target, anchor_target

MISSING = "???"


def anchor(value: Any, folder: Path, key: str = "") -> Any:
    """A copy of `value` in plain dictionaries and lists, whose relative paths start from `folder`."""
    value = with_named_samples(value)
    if isinstance(value, Section | Target):
        value = escape(value.model_dump(exclude_unset=True))  # its references are already resolved
    if isinstance(value, Mapping):
        return {str(name): anchor(item, folder, keys.join(key, name)) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [anchor(item, folder, keys.join(key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return str(folder / escape(os.path.expanduser(value)))  # noqa: PTH111 (pathlib's raises for an unknown user)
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
    return str(folder / path)


def _is_on_windows_drive(text: str) -> bool:
    path = PureWindowsPath(text)
    return path.drive.endswith(":") and bool(path.root)
