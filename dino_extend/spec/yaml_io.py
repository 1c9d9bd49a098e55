r"""Reading and writing a spec's YAML. `${` starts a reference, so a literal one, as in a path, is written `\${`."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from textwrap import indent
from typing import Any

import yaml

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.nesting import check_yaml
from dino_extend.spec.target import Quoted

MAX_SPEC_BYTES = 10_000_000

_TAG = "tag:yaml.org,2002:"


class Reference(str):
    """Text whose `${...}` is meant as a reference."""

    __slots__ = ()


def escape(value: Any) -> Any:
    """A copy of `value` whose texts come through interpolation unchanged."""
    if isinstance(value, Mapping):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    if isinstance(value, Reference):
        return str(value)
    if isinstance(value, str) and "${" in value:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def is_escaped_path(text: str) -> bool:
    """In a relative path, such a backslash is taken for Windows' separator."""
    return text.startswith("/") and "\\${" in text


class _TextLoader(yaml.CSafeLoader):
    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.repeats: list[str] = []

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"
                line = key.start_mark.line + 1
                if key.value in first_lines:
                    self.repeats.append(
                        f"{key.value} is on line {first_lines[key.value]} and again on line {line}. Keep one of them."
                    )
                first_lines.setdefault(key.value, line)
        return super().construct_mapping(node, deep)


def _text(_loader: Any, node: Any) -> str:
    return Quoted(node.value) if node.style else node.value


for _name in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(_TAG + _name, lambda _loader, node: node.value)
_TextLoader.add_constructor(f"{_TAG}str", _text)


def parse_yaml(text: str | bytes, source: object) -> tuple[Any, list[str]]:
    """The document, and a problem for each key that it repeats."""
    check_yaml(text, source)
    loader = _TextLoader(text)
    return loader.get_single_data(), loader.repeats


def read_spec_file(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The file's keys, and a problem for each that it repeats."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise DinoExtendError(
            f"Cannot read the spec {path}: {error.strerror}. Give the path of a YAML file."
        ) from error
    if len(content) > MAX_SPEC_BYTES:
        raise DinoExtendError(f"{path} is over {MAX_SPEC_BYTES // 10**6} MB, too large for a spec. Give a YAML file.")
    try:
        tree, repeats = parse_yaml(content, path)
    except yaml.MarkedYAMLError as error:
        raise DinoExtendError(_syntax_message(path, content, error)) from error
    except yaml.YAMLError as error:
        raise DinoExtendError(f"{path} is not UTF-8 text. If it is the spec, save it as UTF-8.") from error
    if not isinstance(tree, dict):
        raise DinoExtendError(f"{path} holds no keys. A spec has sections such as `dataset:` and `train:`.")
    return tree, repeats


def _syntax_message(path: Path, content: bytes, error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    line = lines[number] if number < len(lines) else ""
    problem = " ".join(filter(None, [error.context, error.problem]))
    if error.context_mark and error.context_mark.line != number:
        problem += f" (see also line {error.context_mark.line + 1})"
    if "\t" in line[: len(line) - len(line.lstrip())]:
        fix = "This line is indented with a tab; YAML allows only spaces."
    elif odd := [index for index, text in enumerate(lines[: number + 1]) if "\N{NO-BREAK SPACE}" in text]:
        fix = f"Line {odd[-1] + 1} holds a non-breaking space. Retype it with plain spaces."
    elif line.startswith("```"):
        fix = "Remove the lines of backticks, which were copied from a web page."
    elif '"' in line and "\\" in line:
        fix = "In double quotes a backslash starts an escape; use single quotes or forward slashes."
    else:
        fix = "Check the indentation, brackets and quotes there, and that each key is followed by a colon and a space."
    return f"{path} is not valid YAML at line {number + 1}: {problem}.\n    {line.strip()[:200]}\n{fix}"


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
