"""Reads and edits the Python text of an mmengine config. It is only parsed, never run."""

import ast
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def read_config(text: str) -> dict[str, Any]:
    """Each literal value by its dotted path, such as `model.backbone.depth`. Empty if the text is not Python."""
    values = {}
    for path, node in _nodes(text).items():
        if path.endswith(".type") and isinstance(node, ast.Name | ast.Attribute):  # an imported class
            values[path] = node.id if isinstance(node, ast.Name) else node.attr
        with suppress(*_UNREADABLE):
            values[path] = ast.literal_eval(node)
    return values


def edit_config(text: str, changes: Mapping[str, Any]) -> str:
    """With these literal values replaced, where the text has others. All the rest stays as it is written."""
    nodes, values, data = _nodes(text), read_config(text), text.encode(errors="replace")  # columns count bytes
    starts = [0, 0, *accumulate(map(len, data.splitlines(keepends=True)))]  # by line number, from 1
    edits = [(nodes[path], value) for path, value in changes.items() if values.get(path, value) != value]
    for node, value in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        start, end = starts[node.lineno] + node.col_offset, starts[node.end_lineno or 0] + (node.end_col_offset or 0)
        data = data[:start] + repr(value).encode() + data[end:]
    return data.decode()


def _nodes(text: str) -> dict[str, ast.expr]:
    nodes: dict[str, ast.expr] = {}
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):  # of backslashes in Windows paths
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                nodes.update(_walk(statement.targets[0].id, statement.value))
    return nodes


def _walk(path: str, node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    yield path, node
    children: list[tuple[object, ast.expr]] = []
    if isinstance(node, ast.Call):  # dict(...)
        children = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        children = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.List | ast.Tuple):
        children = list(enumerate(node.elts))
    for name, child in children:
        yield from _walk(f"{path}.{name}", child)
