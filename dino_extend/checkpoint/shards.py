"""Weights that transformers split over several files, and the index that lists them."""

import json
import re
from pathlib import Path

from torch import Tensor

from dino_extend.checkpoint.files import read_file
from dino_extend.core.errors import DinoExtendError

INDEX_SUFFIX = ".index.json"
SHARD = re.compile(r"(model|pytorch_model)-\d+-of-\d+\.(safetensors|bin)")


def shard_names(weights: Path) -> list[str]:
    """Those that an index lists beside itself. Any other file has none."""
    if not weights.name.endswith(INDEX_SUFFIX):
        return []
    try:
        names = sorted(set(json.loads(weights.read_bytes())["weight_map"].values()))
        if not names or any(Path(name).name != name for name in names):
            raise ValueError
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DinoExtendError(
            f"{weights} has no weight_map of files in its own folder: download or copy the model again."
        ) from error
    return names


def read_weights(weights: Path) -> dict[str, Tensor]:
    """Of one file, or of all that an index lists."""
    tensors: dict[str, Tensor] = {}
    for path in [weights.parent / name for name in shard_names(weights)] or [weights]:
        if not path.is_file():
            raise DinoExtendError(f"{weights} lists {path.name}, which is missing: download or copy the model again.")
        if not isinstance(contents := read_file(path), dict):
            raise DinoExtendError(f"{path} holds no named weights: save the model with save_pretrained.")
        tensors |= contents
    return tensors
