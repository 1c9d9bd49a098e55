"""Prepares a model for tracing at one input size."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from dino_extend.models.dino.decoder import QueryHead
from dino_extend.models.dino.encoder import Pyramid
from dino_extend.models.layers import evaluating

_VIT_POSITIONS = "interpolate_pos_encoding"  # a method in transformers, whose antialiased resize ONNX lacks


@contextmanager
def fixed_grids(model: nn.Module, *examples: Tensor) -> Iterator[None]:
    """Makes positional encodings and anchors constants, so that no runtime can round them differently."""
    constants: dict[object, Any] = {}  # by module and size, since an add-on may run the base at a size of its own

    def constant_grid(pyramid: nn.Module, inputs: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
        return output[0], *constants.setdefault((pyramid, *map(int, inputs[0][0].shape[1:3])), output[1:])

    def constant_memory_grid(head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """An add-on that reads the encoder's maps makes their grid again."""
        memory, *others = inputs
        return memory._replace(grid=constants.setdefault(head, memory.grid)), *others

    def constant_positions(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def positions(embeddings: Tensor, height: int, width: int) -> Tensor:
            if (key := (function, int(height), int(width))) not in constants:
                constants[key] = function(embeddings, height, width).detach().clone()
            return constants[key]

        return positions

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Pyramid):
                hooks.enter_context(module.register_forward_hook(constant_grid))
            elif isinstance(module, QueryHead):
                hooks.enter_context(module.register_forward_pre_hook(constant_memory_grid))
            elif hasattr(module, _VIT_POSITIONS):
                vars(module)[_VIT_POSITIONS] = constant_positions(getattr(module, _VIT_POSITIONS))
                hooks.callback(vars(module).pop, _VIT_POSITIONS)
        with evaluating(model):
            model(*examples)
        yield
