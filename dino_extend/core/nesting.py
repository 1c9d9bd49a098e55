"""Limits on the shape of YAML and JSON, checked before parsing: a few bytes can exhaust the stack or the memory."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import yaml

from dino_extend.core.errors import DinoExtendError

MAX_DEPTH = 50
MAX_REPEATED = 20_000  # values that aliases repeat in one file, or references in one spec
_TEXT_PER_VALUE = 100  # characters; a long text counts as several values
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def too_deep(source: object) -> DinoExtendError:
    return DinoExtendError(f"{source} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def text_weight(text: str) -> int:
    return 1 + len(text) // _TEXT_PER_VALUE


def check_yaml(text: str | bytes, source: object) -> None:
    """An alias counts as what it stands for."""
    anchored: dict[str | None, tuple[float, int]] = {}  # the number of values, and the levels that they take
    enclosing: list[list[Any]] = [[None, 0, 0]]  # of each open list or mapping: its anchor, and the same two
    repeated = 0.0
    for event in _events(text, source):
        values, levels = 0.0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append([event.anchor, 1, 0])
            anchored[event.anchor] = (np.inf, 0)  # an alias within it would repeat without end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, below = enclosing.pop()
            values, levels = anchored[anchor] = (values, below + 1)
        elif isinstance(event, yaml.ScalarEvent):
            values, levels = anchored[event.anchor] = (text_weight(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            values, levels = anchored.get(event.anchor, (1, 0))
            if (repeated := repeated + values) > MAX_REPEATED:
                raise DinoExtendError(
                    f"The YAML aliases of {source} repeat more than {MAX_REPEATED:,} values, which is the limit. "
                    f"Use fewer or smaller ones than *{event.anchor} and those before it."
                )
        if len(enclosing) - 1 + levels > MAX_DEPTH:
            raise too_deep(source)
        enclosing[-1][1:] = enclosing[-1][1] + values, max(enclosing[-1][2], levels)


def _events(text: str | bytes, source: object) -> Iterator[yaml.Event]:
    """Up to any bad syntax, which is left for the loader to report."""
    try:
        yield from yaml.parse(text, Loader=yaml.CBaseLoader)
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and so may meet its own limit first
            raise too_deep(source) from error


def parse_json(data: bytes, source: object) -> Any:
    """As `json.loads`."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    if _json_depth(text) > MAX_DEPTH:
        raise too_deep(source)
    return json.loads(text)


def _json_depth(text: str) -> int:
    """In a few passes of C, as a COCO file may have gigabytes."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b""), dtype=np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~is_quote & ~np.logical_xor.accumulate(is_quote)]
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))
