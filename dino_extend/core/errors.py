"""The exceptions that users are meant to see, and imports that wait until they are needed."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

_EXTRAS = {"onnx": "export", "onnxruntime": "export", "optuna": "tune", "h5py": "keras", "av": "video"}


class DinoExtendError(Exception):
    """A problem that the user can fix. The message names the file, the value and the fix."""


def require(module: str) -> Any:
    """The module, or an error that says how to install it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        extra = _EXTRAS.get(package, package)
        raise DinoExtendError(
            f"This needs {package}, which is not installed. Run `pip install {package}`, or in a clone of "
            f'dino-extend `pip install ".[{extra}]"`.'
        ) from None


def import_member(package: str, modules: Mapping[str, str], name: str) -> Any:
    """For a package's `__getattr__`. `modules` has, for each name that it exports, the submodule that defines it."""
    if name not in modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{modules[name]}"), name)


class DivergenceError(DinoExtendError):
    """The model's outputs or weights are no longer finite."""


class OutOfMemoryError(DinoExtendError):
    """A step did not fit in memory."""
