"""Values as YAML that reads back the same, laid out as people write specs."""

from pathlib import PurePath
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
