"""Imports and calls the code that a spec names. Only this module runs a user's file."""

import difflib
import os
import sys
import sysconfig
import traceback
import zlib
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from dino_extend.core.errors import DinoExtendError, require
from dino_extend.spec.target import Target, split_file_target

_FORMS = "Write package.module.name, package.module:name or mine.py:name."
_LIBRARY_FOLDERS = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
)


def resolve(name: str, key: str) -> Any:
    """What `package.name`, `package.module:name` or `/abs/mine.py:name` names. Errors begin with `key`."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it would ask PyPI for its latest version
    try:
        return _find(name)
    except DinoExtendError as error:
        raise DinoExtendError(f"{key}: cannot find {name}. {error}") from error
    except (Exception, SystemExit) as error:
        raise DinoExtendError(f"{key}: importing {name} failed with {describe_failure(error)}") from error


def instantiate(entry: Target, key: str) -> Any:
    """Call the entry's target with its arguments, nested entries first. A constant, such as a dtype, is not called."""
    found = resolve(entry.target, key)
    arguments = {name: _build(value, f"{key}.{name}") for name, value in entry.arguments.items()}
    if not callable(found) and not isinstance(found, ModuleType) and not arguments:
        return found
    if not callable(found):
        raise DinoExtendError(f"{key}: {entry.target} cannot be called. Name a class or a function.")
    try:
        return found(**arguments)
    except Exception as error:
        given = ", ".join(f"{name}={value!r}" for name, value in entry.arguments.items())
        raise DinoExtendError(
            f"{key}: {entry.target}({given}) failed with {describe_failure(error)} Check the entry's arguments."
        ) from error


def describe_failure(error: BaseException) -> str:
    """One sentence in place of a traceback: the exception, and the last line of the user's code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}."


def _build(value: Any, key: str) -> Any:
    if Target.is_entry(value):
        return instantiate(Target.model_construct(value), key)
    if isinstance(value, dict):
        return {name: _build(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_build(item, f"{key}.{index}") for index, item in enumerate(value)]
    return str(value) if isinstance(value, str) else value  # a library may be unable to store a Quoted


def _find(name: str) -> Any:
    if in_file := split_file_target(name):
        owner, steps = in_file[0], in_file[1].split(".")
        found: Any = _run_file(Path(owner))
    else:
        owner, *steps = name.replace(":", ".", 1).split(".")
        if not steps or steps[-1] == "py" or not all(step.isidentifier() for step in (owner, *steps)):
            raise DinoExtendError(_FORMS)
        found = _import_package(owner, steps[-1])
    for step in steps:
        found, owner = _member(found, step, owner), f"{owner}.{step}"
    return found


def _import_package(package: str, wanted: str) -> ModuleType:
    if package == "albumentations":
        return require(package)
    if module := _import_if_present(package):
        return module
    raise DinoExtendError(
        f"No package called {package} is installed. Install it, or write its full name. "
        f"For a file of your own beside the spec, write {package}.py:{wanted}."
    )


def _member(found: Any, name: str, owner: str) -> Any:
    if hasattr(found, name):
        return getattr(found, name)
    if hasattr(found, "__path__") and (module := _import_if_present(f"{found.__name__}.{name}")):
        return module
    nearest = difflib.get_close_matches(name, dir(found), n=1)
    raise DinoExtendError(
        f"{owner} has no {name}. " + (f"Did you mean {nearest[0]}?" if nearest else "Check the name.")
    )


def _import_if_present(module: str) -> ModuleType | None:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise  # the module is there, but needs another that is not
        return None


def _run_file(path: Path) -> ModuleType:
    """Once for each version of the file, so that an edit takes effect in a notebook that is still running."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise DinoExtendError(
            f"Cannot read {path}: {error.strerror}. A relative path starts from the spec's folder."
        ) from error
    name = f"_dino_extend_user_{zlib.crc32(os.fsencode(path)):08x}{zlib.crc32(source):08x}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that it finds its neighbours but they hide no library
    module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look for it there
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module
