"""YAML, with every scalar kept as the text that was typed.

A key's own type then decides what the text means. YAML's guesses would make `2e-4` a word,
a class called `no` a boolean, and one called `007` the number 7.
"""

from pathlib import Path
from typing import Any

import yaml

from dino_extend.errors import DinoExtendError
from dino_extend.spec.target import Quoted

MAX_SPEC_BYTES = 10_000_000

_TAG = "tag:yaml.org,2002:"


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


def parse_yaml(text: str | bytes) -> tuple[Any, list[str]]:
    """The document, and a problem for each key that it repeats."""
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
        tree, repeats = parse_yaml(content)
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
