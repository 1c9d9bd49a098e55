"""Walking the nested dictionaries that trainers store beside the weights."""

from collections.abc import Callable, Iterator
from typing import Any


def entries(tree: dict[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not itself a dictionary, with its dotted path."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from entries(value, f"{parent}{key}.")
        else:
            yield f"{parent}{key}", value


def map_entries(tree: dict[Any, Any], edit: Callable[[str, Any], Any], parent: str = "") -> dict[Any, Any]:
    """A copy in which each of `entries(tree)` is replaced by `edit(path, value)`."""
    return {
        key: map_entries(value, edit, f"{parent}{key}.") if isinstance(value, dict) else edit(f"{parent}{key}", value)
        for key, value in tree.items()
    }
