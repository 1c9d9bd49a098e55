"""Imports the libraries that only some commands need."""

from importlib import import_module
from typing import Any

from dino_extend.errors import DinoExtendError

_EXTRAS = {"onnx": "export", "onnxruntime": "export", "optuna": "tune", "h5py": "keras"}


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
