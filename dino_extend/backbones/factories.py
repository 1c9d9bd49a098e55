"""The user's own function or class that makes a backbone."""

import sys
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from dino_extend.backbones.discovery import SMALL, output_shapes
from dino_extend.backbones.keras_files import import_keras
from dino_extend.errors import DinoExtendError
from dino_extend.model.backbones.keras_body import KerasBody
from dino_extend.targets import describe_failure, resolve

_made: WeakSet[nn.Module] = WeakSet()


def open_factory(source: str, arguments: dict[str, Any]) -> nn.Module:
    factory = resolve(source, "model.backbone")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise DinoExtendError(f"model.backbone: {source} is not a factory. Name a function or class that makes one.")
    try:
        # Not `targets.instantiate`: arguments can come from a checkpoint, and must never be taken for code.
        module = factory(**arguments)
    except Exception as error:
        raise DinoExtendError(
            f"model.backbone: {source} failed with {describe_failure(error)} Check model.backbone_args: {arguments}."
        ) from error
    is_keras = "keras" in sys.modules and isinstance(module, sys.modules["keras"].Model) and import_keras()
    if not isinstance(module, nn.Module):
        raise DinoExtendError(f"model.backbone: {source} returned a {type(module).__name__}. Return an nn.Module.")
    if module in _made:  # the old model and the new one would share their weights
        raise DinoExtendError(f"model.backbone: {source} returned the same module twice. Make a new one in each call.")
    _made.add(module)
    return _storable(KerasBody(module) if is_keras else module.cpu(), source)


def _storable(module: nn.Module, source: str) -> nn.Module:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        output_shapes(module, SMALL, source)  # gives lazy layers their sizes
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor) or not value.isfinite().all():
            raise DinoExtendError(
                f"model.backbone: the state of {source} holds {name}, but a checkpoint stores only finite tensors. "
                "Leave it out of state_dict(), for example with register_buffer(..., persistent=False)."
            )
    return module
