"""Finds a module's feature maps, with their channels and strides, by running it."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from dino_extend.errors import DinoExtendError
from dino_extend.model.architecture import FeatureMap
from dino_extend.model.backbones.foreign import named_outputs
from dino_extend.targets import describe_failure

# Height and width. Between the first two, every axis of a map changes but its channels.
SMALL, LARGE = (128, 192), (192, 320)
_MULTIPLES = (1, 4, 16, 32)
_COARSEST_MULTIPLE = 64  # of SMALL and LARGE


def find_maps(module: nn.Module, source: str) -> list[FeatureMap]:
    """Finest first. Outputs that are no maps, such as logits, are left out."""
    small, large = (output_shapes(module, size, source) for size in (SMALL, LARGE))
    maps = [found for name in small if (found := _as_map(name, small[name], large.get(name, ())))]
    if not maps:
        shapes = ", ".join(str(list(shape)) for shape in small.values()) or "no tensor"
        raise DinoExtendError(
            f"The backbone {source} returns no feature map: a {SMALL[1]} x {SMALL[0]} picture gives {shapes}. "
            "It must return (B, C, H, W) or (B, H, W, C) tensors that grow with the picture, alone or in a list, "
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
            f"The backbone {source} failed on a {size[1]} x {size[0]} picture with {describe_failure(error)} "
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
