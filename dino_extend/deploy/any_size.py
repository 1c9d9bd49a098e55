"""Prepares a model for a trace whose graph takes any height and width."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dino_extend.core.free_sizes import at_least, free_sizes
from dino_extend.ops import reference


@contextmanager
def any_size() -> Iterator[None]:
    with free_sizes(), _KeepingSizes():
        yield


class _KeepingSizes(TorchFunctionMode):
    """Replaces the calls that would turn traced sizes into constants, in transformers' models as in ours."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is torch.ops.dino_extend.deformable_attention.default:
            value, sides, *others = args
            with self:
                return reference.forward(value, list(zip(sides[::2], sides[1::2], strict=True)), *others)
        if function is Tensor.unflatten and len(args) == 3:  # the exporter takes its result to have the example's shape
            tensor, axis, sizes = args
            return tensor.reshape(*tensor.shape[: axis % tensor.ndim], *sizes, *tensor.shape[axis % tensor.ndim + 1 :])
        if function in (torch.tensor, torch.as_tensor) and isinstance(args[0], list | tuple) and _has_tensor(args[0]):
            return _stacked(args[0]).to(function(*args, **options).dtype)
        if function is torch.linspace and len(args) == 3:  # its translation divides by zero for a single step
            start, end, steps = args
            return start + torch.arange(steps, **options) * ((end - start) / at_least(steps - 1, 1))
        return function(*args, **options)


def _has_tensor(nested: Any) -> bool:
    return any(map(_has_tensor, nested)) if isinstance(nested, list | tuple) else isinstance(nested, Tensor)


def _stacked(nested: Any) -> Tensor:
    if isinstance(nested, list | tuple):
        return torch.stack([_stacked(item) for item in nested])
    return nested if isinstance(nested, Tensor) else torch.tensor(nested)
