"""A stand-in for the `pickle` module that imports and calls nothing that the file names, tensors apart.

Every other class or function becomes a `Record` of how it would have been used; `plain` then reads the data out.
"""

import codecs
import pickle
import re
from collections import OrderedDict
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any

import numpy as np
import torch

_ALLOWED: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "_codecs.encode": lambda text, _encoding: codecs.encode(text, "latin1"),  # how protocol 2 stores bytes
}
_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_parameter")


class Record:
    """Takes whatever the pickle does to an object, and only writes it down."""

    origin = ""  # the dotted name of the class or function
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.entries, record.elements = arguments, {}, []
        return record

    def __call__(self, *_arguments: Any) -> "Record":
        return Record()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            # Wrapped, since a pickle can set attributes on whatever it is handed.
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        return _ALLOWED.get(origin) or type("Record", (Record,), {"origin": origin})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def plain(value: Any, done: dict[int, Any] | None = None) -> Any:
    """`value` as tensors, numbers, text and their containers. What has no such form becomes None."""
    if value is None or isinstance(value, torch.Tensor | str | int | float):
        return value
    done = {} if done is None else done
    if id(value) not in done:
        done[id(value)] = (value, None)  # ends cycles, and keeps the id from being reused
        done[id(value)] = (value, _convert(value, done))
    return done[id(value)][1]


def _convert(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, Record):
        return plain(_data_of(value), done)
    if isinstance(value, dict):
        return {plain(key, done): plain(item, done) for key, item in value.items() if not isinstance(key, Record)}
    if isinstance(value, list | tuple):
        items = [plain(item, done) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return None


def _data_of(record: Record) -> Any:
    package, name = record.origin.split(".")[0], record.origin.split(".")[-1]
    if package == "numpy":
        return _numpy_values(name, record)
    if package == "pathlib":
        return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*record.arguments))
    if package == "omegaconf" and isinstance(record.state, dict):
        return record.state.get("_content", record.state.get("_val"))
    if name.endswith("Namespace"):
        return record.state or {}
    if len(record.arguments) == 1 and isinstance(record.arguments[0], dict | list):
        return record.arguments[0]  # built from its contents, as sets and mmengine's ConfigDict are
    return record.entries or record.elements or None


def _numpy_values(builder: str, record: Record) -> Any:
    """A NumPy scalar or array as Python values."""
    if builder == "scalar":
        (dtype, data), shape, column_major = record.arguments, (), False
    elif builder == "_reconstruct":
        _version, shape, dtype, column_major, data = record.state
    else:
        return None
    if isinstance(data, list):  # an array of objects
        return data
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not isinstance(data, bytes) or not re.fullmatch(r"[biufU][1-9]\d*", code):
        return None
    return np.frombuffer(data, byte_order + code).reshape(shape, order="F" if column_major else "C").tolist()
