"""Write docs/spec-reference.md from the spec's schema: `python scripts/make_spec_reference.py`."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from dino_extend.core.files import write_text
from dino_extend.spec.keys import NO_EFFECT, ONLY_VARIANT, OTHER_TASKS, join
from dino_extend.spec.schema import APPLIES_WHEN, Schema, exact_schema
from dino_extend.spec.values import as_typed

PAGE = Path(__file__).parents[1] / "docs" / "spec-reference.md"

INTRODUCTION = """\
# Spec reference

<!-- Written by scripts/make_spec_reference.py. To change it, edit dino_extend/spec and run that script. -->

Every key of the spec. [The training page](training.md#write-a-spec) explains overrides and paths.
A key that is set where it does not apply gets a notice. Choices may be written in any case."""

_WORDS = {"integer": "integer", "number": "number", "boolean": "true or false", "string": "text"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render() -> str:
    uses: dict[str, list[tuple[str, Schema]]] = {}
    for key, section in _sections(exact_schema(), ""):
        uses.setdefault(section.get("title", ""), []).append((key, section))
    return "\n\n".join([INTRODUCTION, *map(_chapter, uses.values()), _taos_other_keys()]) + "\n"


def _sections(node: Schema, key: str) -> Iterator[tuple[str, Schema]]:
    """Every group of fixed keys, with the key that holds it or a list or mapping of it."""
    if _is_section(node):
        yield key, node
        for name, inner in node["properties"].items():
            yield from _sections(inner, join(key, name))
    for part in (node.get("items"), node.get("additionalProperties"), *node.get("anyOf", [])):
        if isinstance(part, dict):
            yield from _sections(part, key)


def _is_section(node: Schema) -> bool:
    return node.get("additionalProperties") is False


def _chapter(uses: Sequence[tuple[str, Schema]]) -> str:
    key, section = uses[0]
    rows = [
        _row(name, inner, name in section.get("required", []))
        for name, inner in section["properties"].items()
        if not _is_section(inner)
    ]
    columns = 5 if any(row[4] for row in rows) else 4
    table = _table(["Key", "Type", "Default", "Meaning", "Applies when"][:columns], [row[:columns] for row in rows])
    others = f" The same keys go under {_code_list([other for other, _ in uses[1:]])}." if uses[1:] else ""
    return f"## `{key}`\n\n{section['description']}{others}\n\n{table}" if key else f"## Top level\n\n{table}"


def _row(name: str, node: Schema, required: bool) -> list[str]:
    conditions = " and ".join(re.sub(r"^\S+", r"`\g<0>`", text) for text in node.get(APPLIES_WHEN, []))
    default = "required" if required else _default(node.get("default"))
    return [f"`{name}`", _type(node), default, node["description"], conditions]


def _default(value: object) -> str:
    if value in (None, [], {}):
        return "unset"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(node: Schema) -> str:
    if "anyOf" in node:
        return ", or ".join(map(_type, node["anyOf"]))
    if "enum" in node:
        return _code_list(node["enum"])
    if node.get("type") == "array":
        return f"list of {_type(node['items'])}" if node["items"] else "list"
    if node.get("type") == "object":
        return _object_type(node)
    word = "path" if node.get("format") == "path" else _WORDS[node["type"]]
    bounds = ", ".join(f"{sign} {node[name]:.12g}" for name, sign in _BOUNDS.items() if name in node)
    return f"{word} {bounds}".strip()


def _object_type(node: Schema) -> str:
    if "properties" in node:
        first = list(node["properties"])[:2]
        return f"`{{{', '.join(first)}, ...}}`"
    values = node.get("additionalProperties")
    return f"mapping to {_type(values)}" if isinstance(values, dict) and values else "mapping"


def _taos_other_keys() -> str:
    def section_of(key: str) -> str:
        return key.rpartition(".")[0]

    unused = [
        [f"`{section}`" if section else "Top level", _code_list([key.rpartition(".")[2] for key in members])]
        for section, members in groupby(sorted(NO_EFFECT, key=section_of), section_of)
    ]
    variants = [[f"`{key}`", f"`{as_typed(value)}`"] for key, value in ONLY_VARIANT.items()]
    return "\n\n".join(
        [
            "## TAO's keys that have no effect",
            "These are accepted, and a command names those that concern it in one notice. "
            f"No command reads the sections {_code_list(OTHER_TASKS)}.",
            _table(["Section", "Keys"], unused),
            "## TAO's variants of DINO",
            "Any other value of these keys is an error.",
            _table(["Key", "The only value"], variants),
        ]
    )


def _code_list(words: Sequence[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


if __name__ == "__main__":
    write_text(PAGE, render())
    print(f"Wrote {PAGE}.")
