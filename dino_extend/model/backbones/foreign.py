"""Any module that returns feature maps, made to behave as our own backbones do."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.model.architecture import ForeignShape
from dino_extend.model.backbones.traceable import ResizingByMatrices
from dino_extend.model.layers import Recomputable


@dataclass(frozen=True)
class BuildableShape(ForeignShape):
    """With the means to make the module, which a stored shape lacks: a name in a file never runs by itself."""

    make: Callable[[], nn.Module] = field(kw_only=True, compare=False, repr=False)


class ForeignBackbone(Recomputable):
    scale: Tensor
    shift: Tensor

    def __init__(self, shape: BuildableShape) -> None:
        super().__init__()
        self.shape = shape
        self.body = shape.make()
        self.widths = [found.channels for found in shape.maps]
        if shape.pixels:
            self.register_buffer("scale", torch.tensor(shape.pixels.scale)[:, None, None], persistent=False)
            self.register_buffer("shift", torch.tensor(shape.pixels.shift)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        with ResizingByMatrices() if torch.jit.is_tracing() else nullcontext():
            outputs = named_outputs(self.body(self._with_its_pixels(self._at_a_size_it_takes(images))))
        return [
            outputs[found.name] if found.channels_last else outputs[found.name].permute(0, 2, 3, 1)
            for found in self.shape.maps
        ]

    def _at_a_size_it_takes(self, images: Tensor) -> Tensor:
        """Stretched, not padded: boxes in 0..1 survive a stretch."""
        multiple, least = self.shape.size_multiple, self.shape.maps[-1].stride
        if not any(side < least or side % multiple for side in images.shape[2:]):
            return images
        sides = [max(int(side), least) for side in images.shape[2:]]
        return F.interpolate(images, [side + -side % multiple for side in sides], mode="bilinear")

    def _with_its_pixels(self, images: Tensor) -> Tensor:
        if self.shape.pixels is None:
            return images
        images = images * self.scale + self.shift
        return images[:, [2, 1, 0]] if self.shape.pixels.blue_first else images


def named_outputs(outputs: Any) -> dict[str, Any]:
    """By key, else by position."""
    if isinstance(outputs, Mapping):
        return {str(name): output for name, output in outputs.items()}
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return {str(position): output for position, output in enumerate(listed)}
