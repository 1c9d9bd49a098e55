"""A Keras file, cut at the layers that the spec names."""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dino_extend.errors import DinoExtendError
from dino_extend.extras import require
from dino_extend.model.backbones.keras_body import KerasBody
from dino_extend.targets import describe_failure

MOST_LISTED = 4  # layers of each size
_INHERITED = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
_STALE_ARGUMENTS = {"DepthwiseConv2D": _INHERITED, "SeparableConv2D": _INHERITED, "Conv2DTranspose": ("groups",)}


def open_keras(path: Path, layers: Sequence[str]) -> KerasBody:
    keras = import_keras()
    with keras.device("cpu"):
        model = _load(path)
        _check_input(model, path)
        # In the model's order, so that the order in the spec cannot change the keys of the weights.
        names = list(dict.fromkeys(layer.name for layer in _maps(model) if layer.name in layers))
        if not layers or set(names) != set(layers):
            wrong = ", ".join(name for name in layers if name not in names)
            problem = f"has no feature map called {wrong}" if wrong else "is a Keras file"
            raise DinoExtendError(f"{path} {problem}. Set model.backbone_layers to some of these:\n{_choices(model)}")
        return KerasBody(_cut(model, names, path), names)


def import_keras() -> Any:
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "torch"  # read once, on import
    keras = require("keras")
    if (backend := keras.backend.backend()) != "torch":
        raise DinoExtendError(
            f"Keras {keras.__version__} is loaded with its {backend} back end, and a backbone needs Keras 3 on torch. "
            "Set the environment variable KERAS_BACKEND=torch before Keras is imported; in a notebook, restart first."
        )
    return keras


def _load(path: Path) -> Any:
    if not path.exists():
        raise DinoExtendError(f"The Keras file {path} does not exist. A relative path starts from the spec's folder.")
    try:
        with TemporaryDirectory() as folder:
            readable = path if path.suffix.lower() == ".keras" else _updated_copy(path, Path(folder))
            return import_keras().saving.load_model(readable, compile=False, safe_mode=True)
    except DinoExtendError:
        raise
    except Exception as error:  # a damaged file can make Keras raise anything
        raise DinoExtendError(f"Keras cannot open {path}: {_why(error)}") from error


def _why(error: BaseException) -> str:
    """Keras wraps the cause in errors that quote the whole architecture."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if "safe_mode" in str(error):
        return (
            "it holds Python code, such as a Lambda layer, and safe mode stays on. "
            "If you trust the file, open it in a factory that returns the Keras model."
        )
    return (
        f"{describe_failure(error)[:300]} It may be damaged or encrypted. If it has layers of your own, "
        "open it in a factory that returns the Keras model."
    )


def _updated_copy(path: Path, folder: Path) -> Path:
    """An HDF5 file in which what Keras 2 wrote, and Keras 3 refuses or misreads, is put in Keras 3's terms."""
    copy = Path(shutil.copyfile(path, folder / "model.h5"))
    with require("h5py").File(copy, "r+") as file:
        if "model_config" not in file.attrs:
            raise DinoExtendError(f"{path} holds weights but no architecture. Save the whole model, with model.save.")
        file.attrs["model_config"] = json.dumps(json.loads(file.attrs["model_config"], object_hook=_updated))
    return copy


def _updated(entry: dict[str, Any]) -> dict[str, Any]:
    for key, value in entry.items():
        if key.endswith("_initializer") and isinstance(value, dict):
            value.get("config", {}).pop("dtype", None)
    for key in _STALE_ARGUMENTS.get(entry.get("class_name", ""), ()):
        entry["config"].pop(key, None)
    if entry.get("class_name") == "Sequential" and (layers := entry["config"]["layers"]):
        shape = layers[0]["config"].get("batch_input_shape")
        if shape and layers[0]["class_name"] != "InputLayer":
            layers.insert(0, {"class_name": "InputLayer", "config": {"batch_input_shape": shape}})
    return entry


def _check_input(model: Any, path: Path) -> None:
    shapes = [tuple(tensor.shape) for tensor in getattr(model, "inputs", None) or ()]
    if len(shapes) != 1 or len(shapes[0]) != 4 or 3 not in (shapes[0][1], shapes[0][3]):
        raise DinoExtendError(
            f"{path} takes inputs of shapes {shapes}. Use a functional or sequential model of one colour picture."
        )


def _is_model(layer: Any) -> bool:
    return bool(getattr(layer, "layers", None) and getattr(layer, "inputs", None))


def _output(layer: Any) -> Any:
    """Of its latest call: a Sequential calls its layers again as it grows."""
    return layer._inbound_nodes[-1].output_tensors[0]


def _maps(model: Any) -> Iterator[Any]:
    """The layers that could be feature maps, with those of a nested model in its place."""
    for layer in model.layers:
        if _is_model(layer):
            yield from _maps(layer)
        elif len(_output(layer).shape) == 4 and _output(layer) is not model.inputs[0]:
            yield layer


def _cut(model: Any, names: list[str], path: Path) -> Any:
    keras, own = import_keras(), {layer.name: layer for layer in model.layers if not _is_model(layer)}
    if own.keys() >= set(names):
        return keras.Model(model.inputs[0], [_output(own[name]) for name in names])
    for inner in filter(_is_model, model.layers):
        if {layer.name for layer in _maps(inner)} >= set(names):
            pictures = inner._inbound_nodes[-1].input_tensors[0]  # after any layers that come before it
            return keras.Model(model.inputs[0], _cut(inner, names, path)(pictures))
    raise DinoExtendError(
        f"model.backbone_layers are {', '.join(names)}, which lie in different models nested in {path}. "
        "Choose layers of one of them."
    )


def _choices(model: Any) -> str:
    """The last layers of each shape, which are the ones that a detector would read."""
    by_shape: dict[tuple[int | None, ...], list[str]] = {}
    for layer in _maps(model):
        shape = tuple(_output(layer).shape[1:])
        if shape.count(1) < 2 and type(layer).__name__ != "ZeroPadding2D":  # neither pooled nor merely padded
            by_shape.setdefault(shape, []).append(layer.name)
    return "\n".join(
        f"  {' x '.join(str(side or '?') for side in shape)}: "
        + ", ".join(["..."] * (len(names) > MOST_LISTED) + names[-MOST_LISTED:])
        for shape, names in by_shape.items()
    )
