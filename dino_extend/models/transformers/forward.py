"""A transformers model's forward pass, on backbone maps that were computed apart from it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import unpadded
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.free_sizes import nearest_multiple, size_of, sizes_are_free

STRIDE = 32  # of the coarsest map of a convolutional backbone


class Inputs(NamedTuple):
    images: Tensor  # (B, 3, H, W)
    padding_mask: Tensor | None  # (B, H, W)
    maps: list[Tensor]  # the backbone's, (B, C, H, W)
    shares: Tensor | None = None  # (B, 1, 4), if the model's boxes are in 0..1 of a canvas that the images are part of

    def of_images(self, chosen: list[int]) -> "Inputs":
        if len(chosen) == len(self.images):
            return self
        mask, shares = (None if part is None else part[chosen] for part in (self.padding_mask, self.shares))
        return Inputs(self.images[chosen], mask, [level[chosen] for level in self.maps], shares)

    def in_images(self, boxes: Tensor) -> Tensor:
        """The model's (B, Q, 4) boxes, in 0..1 of the unpadded images."""
        return boxes if self.shares is None else boxes / self.shares.to(boxes.dtype)


class GivenMaps(nn.Module):
    """Takes the backbone's place in the model, so that its maps can be shared with a teacher or an add-on."""

    def forward(self, images: Any) -> Any:
        return require("transformers.modeling_outputs").BackboneOutput(feature_maps=tuple(images.feature_maps))


def backbone_maps(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """(B, C, H, W) each."""
    maps = backbone(images.contiguous(memory_format=torch.channels_last))
    return list(getattr(maps, "feature_maps", maps))


def run(model: Any, inputs: Inputs, **arguments: Any) -> Any:
    """Outside autocast: half precision cannot place a box to the pixel, and these models do not guard their heads."""
    images, padding_mask, maps, _ = inputs
    carrier: Any = images.view_as(images)  # the model hands it on to `GivenMaps`
    carrier.feature_maps = [level.to(images.dtype) for level in maps]
    try:
        with torch.autocast(images.device.type, enabled=False):
            return model(carrier, None if padding_mask is None else (~padding_mask).long(), **arguments)
    except RuntimeError as error:
        if "k out of range" not in str(error):
            raise
        raise DinoExtendError(
            f"At {images.shape[3]} x {images.shape[2]}, the model has fewer places to choose from than it has queries. "
            "Use a larger input size, and larger dataset.augmentation.scales."
        ) from error


def size_step(backbone_config: Any) -> int:
    has_windows = hasattr(backbone_config, "num_windows")
    return backbone_config.patch_size * backbone_config.num_windows if has_windows else STRIDE


def stretched(images: Tensor, padding_mask: Tensor | None, step: int) -> Tensor:
    """For a model that takes no padding: each image fills the batch's size, rounded to the backbone's step."""
    size = tuple(nearest_multiple(side, step) for side in size_of(images)[::-1])
    if padding_mask is None:
        return (
            images
            if not sizes_are_free() and size == images.shape[2:]
            else F.interpolate(images, size, mode="bilinear")
        )
    return torch.cat([F.interpolate(image[None], size, mode="bilinear") for image in unpadded(images, padding_mask)])


def log_odds(logits: Tensor) -> Tensor:
    """(..., C + 1) logits of a softmax -> (..., C), whose sigmoids are the classes' probabilities."""
    log_shares = logits.log_softmax(-1)
    leads = log_shares.exp() > 0.5
    # 1 - p would round to 0 for a confident query, so its leading class takes the sum of the others instead.
    others = log_shares.masked_fill(leads, -1e4).logsumexp(-1, keepdim=True)
    return (log_shares - torch.where(leads, others, (1 - log_shares.exp().clamp(max=0.5)).log()))[..., :-1]
