"""A Keras 3 model, on its torch back end, as an ordinary module.

Keras's layers are modules too, but they key their weights by names that are numbered per process, keep batch
statistics among the parameters, and ignore `train()` and `to()`. So the tensors live here, by position, and each call
lends them to Keras through a stateless scope.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dino_extend.core.errors import DinoExtendError, require
from dino_extend.spec.user_code import describe_failure

_NORM_NAMES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}

MAX_LISTED = 4  # layers of each size
_INHERITED = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
_STALE_ARGUMENTS = {"DepthwiseConv2D": _INHERITED, "SeparableConv2D": _INHERITED, "Conv2DTranspose": ("groups",)}


class _Slot(NamedTuple):
    """Where one of Keras's variables is kept."""

    variable: Any
    holder: int
    name: str


class _NormHolder(nn.BatchNorm2d):
    """Never called. As a batch norm it changes mode with all the others, and as a subclass it is not synchronised."""


class _Graph:
    """Keras's side, which is no submodule. Nothing in it learns, so copies of a body share it."""

    def __init__(self, model: Any) -> None:
        import keras

        _release(model)
        self.model = model
        self.slots: list[_Slot] = []
        self.norms: dict[int, Any] = {}  # by holder
        for index, (layer, variables) in enumerate(_own_weights(model)):
            if isinstance(layer, keras.layers.BatchNormalization):
                self.norms[index] = layer
            names = _NORM_NAMES if index in self.norms else {}
            self.slots += [
                _Slot(variable, index, names.get(variable.name, f"weight{position}"))
                for position, variable in enumerate(variables)
            ]
        weights = set(map(id, model.weights))
        self.seeds = [state for state in model.variables if id(state) not in weights]  # of dropout layers

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Graph":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Graph, (self.model,)  # an unpickled model has new variables, which the slots must point to


class KerasBody(nn.Module):
    """Takes (B, 3, H, W) images of any size. `names` keys the model's outputs."""

    def __init__(self, model: Any, names: list[str] | None = None) -> None:
        super().__init__()
        self.names = names
        self.channels_last = model.inputs[0].shape[-1] == 3
        self._graph = graph = _Graph(model)
        self.layers = nn.ModuleList(
            _NormHolder(1, affine=False, track_running_stats=False) if index in graph.norms else nn.Module()
            for index in range(len({slot.holder for slot in graph.slots}))
        )
        for variable, index, name in graph.slots:
            _hold(self.layers[index], name, variable)

    @torch.compiler.disable  # the scope is state of the thread, which a compiled graph would not see change
    def forward(self, images: Tensor) -> Any:
        import keras

        graph = self._graph
        for index, norm in graph.norms.items():
            norm.trainable = self.layers[index].training  # Keras's switch between batch and stored statistics
        lent = [(slot.variable, getattr(self.layers[slot.holder], slot.name)) for slot in graph.slots]
        if self.training:  # drawn from PyTorch's generator, so that a seeded run repeats
            lent += [(seed, torch.randint(2**30, tuple(seed.shape))) for seed in graph.seeds]
        with keras.device(str(images.device)), keras.StatelessScope(lent) as scope:
            outputs = graph.model(images.permute(0, 2, 3, 1) if self.channels_last else images, training=self.training)
        if self.training:
            self._keep_statistics(scope)
        return dict(zip(self.names, keras.tree.flatten(outputs), strict=True)) if self.names else outputs

    @torch.no_grad()
    def _keep_statistics(self, scope: Any) -> None:
        for variable, index, name in self._graph.slots:
            holder, latest = self.layers[index], scope.get_current_value(variable)
            # A momentum of 0 marks a batch that is being computed again.
            if index in self._graph.norms and holder.momentum and latest is not getattr(holder, name):
                getattr(holder, name).copy_(latest)


def _release(model: Any) -> None:
    """Undo what the spec decides here: the image's size, the precision, and which layers are frozen."""
    import keras

    model.trainable = True
    for layer in model._flatten_layers():
        for call in layer._inbound_nodes:  # Keras would pass one layer's `training=False` on to all that follow
            call.arguments.kwargs.pop("training", None)
        if layer.dtype_policy.name.startswith("mixed_"):
            layer.dtype_policy = "float32"
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # loading an HDF5 file leaves the stored mean and variance unused
        if isinstance(layer, keras.Model):
            (getattr(layer, "_functional", None) or layer).input_spec = None  # a Sequential wraps its graph


def _own_weights(model: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each layer that has weights, with those that none of its inner layers has."""
    layers = model._flatten_layers()
    owners = {id(variable): layer for layer in layers for variable in layer.weights}  # inner layers come later
    for layer in layers:
        if own := [variable for variable in layer.weights if owners[id(variable)] is layer]:
            yield layer, own


def _hold(holder: nn.Module, name: str, variable: Any) -> None:
    tensor = variable.value.detach().cpu()
    if variable.trainable:
        holder.register_parameter(name, nn.Parameter(tensor))
    else:
        holder.register_buffer(name, tensor)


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
            f"{path} takes inputs of shapes {shapes}. Use a functional or sequential model of one colour image."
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
            images = inner._inbound_nodes[-1].input_tensors[0]  # after any layers that come before it
            return keras.Model(model.inputs[0], _cut(inner, names, path)(images))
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
        + ", ".join(["..."] * (len(names) > MAX_LISTED) + names[-MAX_LISTED:])
        for shape, names in by_shape.items()
    )
