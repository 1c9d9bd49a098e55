"""Values as YAML that reads back the same, laid out as people write specs."""

from collections.abc import Mapping
from pathlib import PurePath
from textwrap import indent
from typing import Any

import yaml

from dino_extend.spec.escaping import escape
from dino_extend.spec.target import Quoted

_TAG = "tag:yaml.org,2002:"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    is_plain = not any(isinstance(item, dict) for item in items)
    return dumper.represent_sequence(f"{_TAG}seq", items, flow_style=is_plain)


_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_scalar(f"{_TAG}str", str(text), style="'"))
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(escape(str(path))))


def dump_yaml(values: Any) -> str:
    # The width keeps one path on one line.
    return yaml.dump(escape(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


def dump_commented(values: Mapping[str, Any], comments: Mapping[str, str], prefix: str = "") -> str:
    """`comments` are by dotted key. Each goes at the end of its key's line."""
    entries = []
    for name, value in values.items():
        key = prefix + name
        if isinstance(value, Mapping) and any(inner.startswith(f"{key}.") for inner in comments):
            text = f"{name}:\n{indent(dump_commented(value, comments, f'{key}.'), '  ')}"
        else:
            text = dump_yaml({name: value})
        entries.append(text.replace("\n", f"  # {comment_text(comments[key])}\n", 1) if key in comments else text)
    return "".join(entries)


def comment_text(text: str) -> str:
    """A line break in a user's name would end the comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
