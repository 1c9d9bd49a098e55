"""The spec as JSON Schema: its exact types, for the reference page, and a form for editors that takes what is typed."""

import re
from collections.abc import Sequence
from typing import Any

from dino_extend.spec import keys
from dino_extend.spec.experiment import Spec
from dino_extend.spec.keys import NO_EFFECT, ONLY_VARIANT, OTHER_TASKS
from dino_extend.spec.values import CONDITIONS, as_typed

Schema = dict[str, Any]

APPLIES_WHEN = "x-applies-when"
_NOTES = ("title", "description", "default", APPLIES_WHEN)

_PLACEHOLDER = {
    "anyOf": [{"enum": [None, "", "???", {}]}, {"type": "string", "pattern": r"\$\{.*\}"}],
}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"}
_TRUTH_WORDS = ("true", "false", "yes", "no", "on", "off", "y", "n", "t", "f", "1", "0")

# What a key's own validator takes besides its type.
_ALSO: dict[str, Schema] = {
    "dataset.batch_size": {"const": -1},
    "train.retention.mode": {"const": False},  # an unquoted `off`, to a YAML 1.1 reader
    "tune.space": {"type": "object"},  # its keys may be nested
}


def exact_schema() -> Schema:
    """Every key's type, default, description and conditions, with no references and no null options."""
    schema = Spec.model_json_schema()
    return _inlined(schema, schema.pop("$defs"), "")


def editor_schema() -> Schema:
    """Accepts what `load_spec` accepts, TAO's other keys included, and no key that it does not know."""
    schema = exact_schema()
    for key in (*NO_EFFECT, *OTHER_TASKS):
        _add_key(schema, key, {"description": "One of TAO's keys. It has no effect here."})
    for key, value in ONLY_VARIANT.items():
        kind = {"type": "boolean"} if isinstance(value, bool) else {"enum": [value]}
        _add_key(schema, key, kind | {"description": f"Only {as_typed(value)} works here."})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dino-extend spec",
        **_options(schema, "")[0],
        "definitions": {"placeholder": _PLACEHOLDER},
    }


def _inlined(node: Schema, definitions: Schema, key: str) -> Schema:
    """Only a section or other object keeps its `title`, by which its uses can be told to be the same."""
    node = {name: value for name, value in node.items() if name != "title"}
    if options := [option for option in node.pop("anyOf", []) if option != {"type": "null"}]:
        if len(options) == 1:
            return _inlined(options[0] | node, definitions, key)
        node["anyOf"] = [_inlined(option, definitions, key) for option in options]
    if reference := node.pop("$ref", None):
        title = reference.rpartition("/")[2]
        return _inlined(definitions[title] | node, definitions, key) | {"title": title}
    for part in ("items", "additionalProperties"):
        if isinstance(node.get(part), dict):
            node[part] = _inlined(node[part], definitions, key)
    if "properties" in node:
        node["properties"] = {
            name: _inlined(inner, definitions, keys.join(key, name)) | _conditions(keys.join(key, name))
            for name, inner in node["properties"].items()
        }
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    return node


def _conditions(key: str) -> Schema:
    return {APPLIES_WHEN: [str(condition) for condition in CONDITIONS[key]]} if key in CONDITIONS else {}


def _add_key(schema: Schema, key: str, entry: Schema) -> None:
    *sections, name = key.split(".")
    for section in sections:
        empty = {"type": "object", "additionalProperties": False, "properties": {}}
        schema = schema["properties"].setdefault(section, empty)
    schema["properties"][name] = entry


def _as_typed(node: Schema, key: str) -> Schema:
    notes = {name: node[name] for name in ("description", "default") if node.get(name) is not None}
    if APPLIES_WHEN in node:
        notes["description"] += f" Applies when {' and '.join(node[APPLIES_WHEN])}."
    also = [_ALSO[key]] if key in _ALSO else []
    return notes | {"anyOf": [*_options(node, key), *also, {"$ref": "#/definitions/placeholder"}]}


def _options(node: Schema, key: str) -> list[Schema]:
    """The ways to write a value of this type. The first is the plain one, which editors offer."""
    plain = {name: value for name, value in node.items() if name not in (*_NOTES, "format")}
    kind = node.get("type")
    if "anyOf" in node:
        return [option for member in node["anyOf"] for option in _options(member, key)]
    if "enum" in node:
        return [plain, _in_any_case(node["enum"])]
    if kind == "object":
        return [_mapping(plain, key)]
    if kind == "array":
        item = node.get("items", {})
        with_commas = [] if item.get("type") == "object" else [{"type": "string", "pattern": ","}]
        return [plain | {"items": _as_typed(item, key)}, *_options(item, key), *with_commas]
    if kind == "boolean":
        return [plain, _in_any_case(_TRUTH_WORDS), {"type": "integer", "minimum": 0, "maximum": 1}]
    if kind == "string":
        return [plain | {"type": ["string", "number", "boolean"]}]  # 007 and no are names too
    return [plain, _NUMBER_AS_TEXT] if kind else [plain]


def _mapping(node: Schema, key: str) -> Schema:
    if "properties" in node:
        node["properties"] = {
            name: _as_typed(inner, keys.join(key, name)) for name, inner in node["properties"].items()
        }
    if isinstance(node.get("additionalProperties"), dict):
        node["additionalProperties"] = _as_typed(node["additionalProperties"], key)
    return node


def _in_any_case(words: Sequence[object]) -> Schema:
    """JSON Schema's patterns have no flag for it."""
    either = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(map(str, words)).lower())
    return {"type": "string", "pattern": f"^({either})$"}
