"""A Keras 3 model, on its torch back end, as an ordinary module.

Keras's layers are modules too, but they key their weights by names that are numbered per process, keep batch
statistics among the parameters, and ignore `train()` and `to()`. So the tensors live here, by position, and each call
lends them to Keras through a stateless scope.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_NORM_NAMES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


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
    """Undo what the spec decides here: the picture's size, the precision, and which layers are frozen."""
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
