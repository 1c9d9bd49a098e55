"""Wraps any module that returns feature maps (timm, a factory or Keras) as a backbone."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dino_extend.core.errors import DinoExtendError
from dino_extend.core.free_sizes import at_least, size_of, sizes_are_free, steps_in
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.models.architecture import FeatureMap, ForeignConfig, PixelChange
from dino_extend.models.layers import Recomputable
from dino_extend.spec.user_code import describe_failure

# Height and width. Between the first two, every axis of a map changes but its channels.
SMALL, LARGE = (128, 192), (192, 320)
_MULTIPLES = (1, 4, 16, 32)
_COARSEST_MULTIPLE = 64  # of SMALL and LARGE

# Mean and std of red, green and blue in 0..1. The first three are named as in Keras's `preprocess_input`.
_STYLES = {
    "torch": (Preprocessing.mean, Preprocessing.std),
    "caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3),
    "tf": ((0.5,) * 3, (0.5,) * 3),
    "unit": ((0.0,) * 3, (1.0,) * 3),
    "raw": ((0.0,) * 3, (1 / 255,) * 3),
}


class ResizingByMatrices(TorchFunctionMode):
    """Turns an antialiased resize, which ONNX export cannot translate, into one matrix product per axis."""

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


@dataclass(frozen=True)
class BuildableConfig(ForeignConfig):
    """A config plus the function that makes the module. Stored configs have none, so a file alone runs no code."""

    make: Callable[[], nn.Module] = field(kw_only=True, compare=False, repr=False)


class ForeignBackbone(Recomputable):
    scale: Tensor
    shift: Tensor

    def __init__(self, config: BuildableConfig) -> None:
        super().__init__()
        self.config = config
        self.body = config.make()
        self.widths = [found.channels for found in config.maps]
        if config.pixels:
            self.register_buffer("scale", torch.tensor(config.pixels.scale)[:, None, None], persistent=False)
            self.register_buffer("shift", torch.tensor(config.pixels.shift)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        with ResizingByMatrices() if torch.jit.is_tracing() and not sizes_are_free() else nullcontext():
            outputs = named_outputs(self.body(self._renormalised(self._resized_to_fit(images))))
        return [
            outputs[found.name] if found.channels_last else outputs[found.name].permute(0, 2, 3, 1)
            for found in self.config.maps
        ]

    def _resized_to_fit(self, images: Tensor) -> Tensor:
        """Stretched, not padded: boxes in 0..1 survive a stretch."""
        multiple, least = self.config.size_multiple, self.config.maps[-1].stride
        if not sizes_are_free() and not any(side < least or side % multiple for side in images.shape[2:]):
            return images
        sides = [steps_in(at_least(side, least), multiple) * multiple for side in size_of(images)[::-1]]
        return F.interpolate(images, sides, mode="bilinear")

    def _renormalised(self, images: Tensor) -> Tensor:
        if self.config.pixels is None:
            return images
        images = images * self.scale + self.shift
        return images[:, [2, 1, 0]] if self.config.pixels.blue_first else images


def named_outputs(outputs: Any) -> dict[str, Any]:
    """By key, else by position."""
    if isinstance(outputs, Mapping):
        return {str(name): output for name, output in outputs.items()}
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return {str(position): output for position, output in enumerate(listed)}


def find_maps(module: nn.Module, source: str) -> list[FeatureMap]:
    """Finest first. Outputs that are no maps, such as logits, are left out."""
    small, large = (output_shapes(module, size, source) for size in (SMALL, LARGE))
    maps = [found for name in small if (found := _as_map(name, small[name], large.get(name, ())))]
    if not maps:
        shapes = ", ".join(str(list(shape)) for shape in small.values()) or "no tensor"
        raise DinoExtendError(
            f"The backbone {source} returns no feature map: a {SMALL[1]} x {SMALL[0]} image gives {shapes}. "
            "It must return (B, C, H, W) or (B, H, W, C) tensors that grow with the image, alone or in a list, "
            "tuple or dictionary. Leave out any classifier, pooling or resizing to a fixed size."
        )
    return sorted(maps, key=lambda found: found.stride)


def find_size_multiple(module: nn.Module, source: str) -> int:
    """A module that adds an upsampled map to a finer one, for example, cannot take every size."""
    for multiple in _MULTIPLES:
        with suppress(DinoExtendError):
            # Just over and just under a round size, for layers that round up and those that round down.
            output_shapes(module, (SMALL[0] + multiple, SMALL[1] - multiple), source)
            return multiple
    return _COARSEST_MULTIPLE


@torch.no_grad()
def output_shapes(module: nn.Module, size: tuple[int, int], source: str) -> dict[str, tuple[int, ...]]:
    """Leaves the module in evaluation mode."""
    try:
        outputs = named_outputs(module.eval()(torch.zeros(1, 3, *size)))
    except Exception as error:
        raise DinoExtendError(
            f"The backbone {source} failed on a {size[1]} x {size[0]} image with {describe_failure(error)} "
            "It must take a (B, 3, H, W) tensor of any size: one that is tied to a single size cannot be used."
        ) from error
    return {name: tuple(output.shape) for name, output in outputs.items() if isinstance(output, Tensor)}


def _as_map(name: str, small: tuple[int, ...], large: tuple[int, ...]) -> FeatureMap | None:
    if len(small) != 4 or len(large) != 4:
        return None
    grew = [after > before for before, after in zip(small[1:], large[1:], strict=True)]
    if grew not in ([False, True, True], [True, True, False]):
        return None
    channels_last = grew[0]
    channels, width = (3, 2) if channels_last else (1, 3)
    # From the growth, since an unpadded convolution trims the border.
    stride = round((LARGE[1] - SMALL[1]) / (large[width] - small[width]))
    return FeatureMap(name, small[channels], max(stride, 1), channels_last)


def pixel_change(module: nn.Module, style: str | None, given: Preprocessing) -> PixelChange | None:
    """None if the backbone takes what the detector is given. A timm model says what it expects."""
    config = getattr(module, "pretrained_cfg", None) or {}
    mean, std = _STYLES[style] if style else (config.get("mean", given.mean), config.get("std", given.std))
    scale, shift = np.divide(given.std, std), np.subtract(given.mean, mean) / std
    if style != "caffe" and np.allclose(scale, 1) and np.allclose(shift, 0):
        return None
    return PixelChange(tuple(scale.tolist()), tuple(shift.tolist()), blue_first=style == "caffe")
