"""Antialiased resizing, which a ViT applies to its position code and which PyTorch cannot write as ONNX."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode


class ResizingByMatrices(TorchFunctionMode):
    """Within it, such a resize is a product with one constant matrix for each axis."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        is_antialiased = function is F.interpolate and options["antialias"] and not options["align_corners"]
        if not is_antialiased or not isinstance(options["size"], list | tuple):
            return function(*args, **options)
        sides = zip(args[0].shape[2:], options["size"], strict=True)
        rows, columns = (_weights(int(old), int(new), options["mode"]) for old, new in sides)
        return rows @ args[0] @ columns.t()


def _weights(old: int, new: int, mode: str) -> Tensor:
    """(new, old). From Pillow, whose filters PyTorch's follow, since a tracer would record PyTorch's own."""
    resized = Image.fromarray(np.eye(old, dtype=np.float32)).resize((old, new), Image.Resampling[mode.upper()])
    return torch.tensor(np.array(resized))
