"""What the text of `model.backbone` names. Nothing here imports or opens it."""

import os
from enum import Enum
from pathlib import Path

from dino_extend.spec.target import anchor_target

TIMM_PREFIX = "timm:"
KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")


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
