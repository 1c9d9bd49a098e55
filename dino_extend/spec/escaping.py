r"""`${` starts a reference, so text that only happens to hold it, such as a folder's name, is written `\${`."""

import re
from collections.abc import Mapping
from typing import Any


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
