"""pydantic's findings, in the spec's own terms."""

import re
import reprlib

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dino_extend.spec import keys

_EXPECTED = {
    "int_parsing": "should be a whole number",
    "float_parsing": "should be a number",
    "bool_parsing": "should be true or false",
    "path_type": "should be one path",
    "string_type": "should be text",
    "model_type": "should be a section of indented `key: value` lines",
    "dict_type": "should be a mapping of `name: value` lines",
}


def describe_errors(error: ValidationError) -> list[str]:
    """One line for each wrong value."""
    by_key: dict[str, str] = {}
    for details in error.errors():
        key = _key_of(details)
        by_key.setdefault(key, f"{key}: {_explain(details)}")
    return list(by_key.values())


def _key_of(details: ErrorDetails) -> str:
    key = ""
    for step in details["loc"]:
        inner = keys.join(key, step)
        if keys.without_indices(inner) not in keys.FIELDS and not keys.can_hold(key, dict):
            break  # what follows names a member of a union
        key = inner
    return key


def _explain(details: ErrorDetails) -> str:
    kind, value = details["type"], details["input"]
    if kind == "missing":
        return "needs a value."
    if kind == "value_error":
        return f"{details['msg'].removeprefix('Value error, ')}."
    if value is None:
        return "has no value. Put one that starts with #, or a name such as null, in quotes."
    expected = _EXPECTED.get(kind) or re.sub(r"^\w+ | after validation.*", "", details["msg"])
    hint = " Write decimals with a point." if kind == "float_parsing" and "," in value else ""
    return f"{expected}, but is {reprlib.repr(value)}.{hint}"
