"""Finds the dictionary of weights in a file, wherever its trainer put it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dino_extend.core.classes import short_list
from dino_extend.core.errors import DinoExtendError

_USUAL = (("state_dict",), ("model",), ("model_state_dict",), ())  # the last is a bare dictionary of weights
_AVERAGED = re.compile(r"ema|swa|avg|average|shadow", re.IGNORECASE)
_MAX_DEPTH = 5


class Container(NamedTuple):
    place: tuple[Any, ...]  # the keys that lead to it
    entries: dict[Any, Any]
    parent: object

    @property
    def name(self) -> str:
        return ".".join(map(str, self.place))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: item for key, item in self.entries.items() if isinstance(key, str) and isinstance(item, Tensor)}


def find_container(
    contents: object, path: Path, is_wanted: Callable[[dict[str, Tensor]], bool] | None = None
) -> Container | None:
    """A usual place comes first, and an average last. If none `is_wanted`, the large ones are chosen among."""
    found = [container for container in _containers(contents) if container.tensors]
    if not found:
        return None
    most = max(len(container.tensors) for container in found)
    copies = [container for container in found if is_wanted and is_wanted(container.tensors)]
    copies = copies or [container for container in found if 2 * len(container.tensors) > most]
    if usual := [container for place in _USUAL for container in copies if container.place == place]:
        return usual[0]
    first, *others = [container for container in copies if not _AVERAGED.search(container.name)] or copies
    if differing := [other.name for other in others if not _same(first.tensors, other.tensors)]:
        raise DinoExtendError(
            f"{path} holds different weights under {short_list([first.name, *differing])}: "
            "save the ones that you want as a file of their own."
        )
    return first


def surroundings(contents: object, container: Container) -> dict[Any, Any]:
    """The rest of the file. What lies beside nested weights, such as their settings, moves up to the top."""
    if not container.place:
        return {key: value for key, value in container.entries.items() if not isinstance(value, Tensor)}
    levels = ((container.parent, container.place[-1]), (contents, container.place[0]))
    return {
        key: value for level, own in levels if isinstance(level, dict) for key, value in level.items() if key != own
    }


def _containers(value: object, place: tuple[Any, ...] = (), parent: object = None) -> Iterator[Container]:
    if isinstance(value, dict):
        yield Container(place, value, parent)
    if isinstance(value, dict | list | tuple) and len(place) < _MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _containers(item, (*place, key), value)


def _same(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(tensor, second[key]) for key, tensor in first.items())
