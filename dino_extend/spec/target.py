"""`{_target_: name, argument: value}`: how a spec names code and backbones. Nothing here imports that code."""

import os
import re
import reprlib
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, RootModel, model_validator

TARGET_KEY = "_target_"

_FILE_TARGET = re.compile(r"(.+\.py):([^\W\d][\w.]*)", re.IGNORECASE)
_WHOLE_NUMBER = r"[-+]?(?:0|[1-9]\d*)"
_NUMBER = rf"(?:{_WHOLE_NUMBER}(?:\.\d*)?|[-+]?\.\d+)(?:[eE][-+]?\d+)?"
_TUPLE = rf"\( *{_NUMBER}(?: *, *{_NUMBER})+ *\)"  # as copied from a library's Python examples
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TIMM_PREFIX = "timm:"
KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")


class Quoted(str):
    """Text that was typed in quotes, and so stays text even if it looks like a number."""

    __slots__ = ()


class Target(RootModel[dict[str, Any]]):
    """Code to call, named by `_target_`, and the arguments to call it with."""

    model_config = ConfigDict(
        json_schema_extra={"required": [TARGET_KEY], "properties": {TARGET_KEY: {"type": "string"}}}
    )

    @property
    def target(self) -> str:
        return self.root[TARGET_KEY]

    @property
    def arguments(self) -> dict[str, Any]:
        """Plain values. An entry nested in them is a dictionary that has the key `_target_`."""
        return {name: value for name, value in self.root.items() if name != TARGET_KEY}

    @staticmethod
    def is_entry(value: Any) -> bool:
        return isinstance(value, dict) and TARGET_KEY in value

    def walk(self, key: str) -> Iterator[tuple[str, "Target"]]:
        """This entry, which is at `key`, and all that are nested in it, each with its own key."""
        return _entries(self.root, key)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if isinstance(value, Target):
            return value.root
        if not cls.is_entry(value):
            raise ValueError(
                f"should be `{TARGET_KEY}: package.name` with its arguments below it, but is {reprlib.repr(value)}"
            )
        return _typed(value, "")


def split_file_target(name: str) -> tuple[str, str] | None:
    """`mine.py:make` as its file and the name in it. None for a name in a module."""
    match = _FILE_TARGET.fullmatch(name.strip())
    return (match[1], match[2]) if match else None


def anchor_target(name: str, folder: Path) -> str:
    """`mine.py:make` with its file's path made absolute. Any other text is returned as it is."""
    parts = split_file_target(name)
    if parts is None or name.startswith("${"):
        return name
    file = os.path.expanduser(parts[0].replace("\\", "/"))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return f"{os.path.normpath(folder / file)}:{parts[1]}"


def _entries(value: Any, key: str) -> Iterator[tuple[str, Target]]:
    if Target.is_entry(value):
        yield key, Target.model_construct(value)
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _entries(item, f"{key}.{step}")


def _typed(value: Any, name: str) -> Any:
    """A spec's scalars are read as text, and an argument has no declared type to say what the text means."""
    if name == TARGET_KEY:
        return _target_name(value)
    if isinstance(value, dict):
        return {str(inner): _typed(item, inner) for inner, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item, name) for item in value]
    if value == "???":
        raise ValueError(f"{name} is still ???. Give it a value")
    if isinstance(value, str):
        return value if isinstance(value, Quoted) else _meaning(value)
    if value is None or isinstance(value, int | float):
        return value
    raise ValueError(
        f"{name} should be a number, text, a list or another `{TARGET_KEY}` entry, but is {reprlib.repr(value)}"
    )


def _target_name(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{TARGET_KEY} should be text such as package.name or mine.py:name, but is {value!r}")
    return value.strip()


def _meaning(text: str) -> Any:
    if re.fullmatch(_WHOLE_NUMBER, text):
        return int(text)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(_TUPLE, text):
        return [_meaning(part.strip()) for part in text[1:-1].split(",")]
    return _WORDS.get(text.lower(), text)


class Kind(Enum):
    BUILT_IN = "built-in"
    TIMM = "timm"
    FACTORY = "factory"
    KERAS = "Keras"


def kind_of(name: str | None) -> Kind:
    if name is None:
        return Kind.BUILT_IN
    if name.startswith(TIMM_PREFIX):
        return Kind.TIMM
    if name.lower().endswith(KERAS_SUFFIXES):
        return Kind.KERAS
    return Kind.FACTORY if ":" in name or "." in name else Kind.BUILT_IN


def is_code(name: str) -> bool:
    """Whether opening it can run the user's code. A Keras architecture can name code, too."""
    return kind_of(name) in (Kind.FACTORY, Kind.KERAS)


def anchor_backbone(name: str, folder: Path) -> str:
    """With the path of a Keras or Python file made absolute."""
    name = name.strip()
    if kind_of(name) is Kind.KERAS and not name.startswith("${"):
        return os.path.normpath(folder / os.path.expanduser(name.replace("\\", "/")))  # noqa: PTH111 (never raises)
    return anchor_target(name, folder)


def short_name(name: str) -> str:
    """Without its folder, since files move."""
    return name.replace("\\", "/").rpartition("/")[2]


def same_backbone(asked: str, stored: str) -> bool:
    """A timm name with no tag stands for any of its weights, and `module:name` is `module.name`."""
    if kind_of(asked) is not kind_of(stored):
        return False
    if kind_of(asked) is Kind.TIMM:
        return asked in (stored, stored.partition(".")[0])
    return short_name(asked).replace(":", ".") == short_name(stored).replace(":", ".")
