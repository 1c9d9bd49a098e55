"""The cache of the frozen features that a branch is trained on."""

import torch
from rich.filesize import decimal
from torch import Tensor

from dino_extend.core.batch import unpadded
from dino_extend.core.display import notice
from dino_extend.models import Detector
from dino_extend.models.architecture import BranchDepth
from dino_extend.models.layers import evaluating
from dino_extend.models.protocol import FrozenFeatures
from dino_extend.retention.disk_cache import Cache, content_key

SAMPLE_SIDE = 128


class FeatureCache:
    """Runs the frozen part of a detector once per input. Features are the same whether or not they were stored."""

    def __init__(
        self, detector: Detector, depth: BranchDepth, model_key: str, cache: Cache, precision: str = "fp32"
    ) -> None:
        self.detector, self.depth, self.model_key, self.cache = detector, depth, model_key, cache
        self.precision = precision  # in which the features are computed, unless they are wanted in fp32

    def of_image(self, image: Tensor, dtype: torch.dtype = torch.float16) -> list[Tensor]:
        """The (H, W, C) maps of one normalised (3, H, W) image, on its device, rounded to `dtype`."""
        pixels = image.cpu().contiguous().numpy()
        precision = "fp32" if dtype == torch.float32 else self.precision
        key = content_key(self.model_key, self.depth, dtype, precision, image.device.type, pixels.shape, pixels.data)
        stored = self.cache.get("features", key)
        if stored is None:
            limit = torch.finfo(dtype).max
            maps = (level.float().clamp(-limit, limit).to("cpu", dtype) for level in self._compute(image, precision))
            stored = {str(index): level for index, level in enumerate(maps)}
            self.cache.put("features", key, stored)
        return [stored[str(index)].to(image.device).float() for index in range(len(stored))]

    def of_batch(
        self, images: Tensor, padding_mask: Tensor | None, dtype: torch.dtype = torch.float16
    ) -> FrozenFeatures:
        """Each image is run without its padding, so its features do not depend on the rest of its batch."""
        return FrozenFeatures(self.depth, [self.of_image(image, dtype) for image in unpadded(images, padding_mask)])

    def announce(self, views: int, training_pixels: int, validation_pixels: int, *, device: torch.device) -> None:
        """Say how much room the features of so many input pixels take, in fp16 and in fp32."""
        if self.cache.folder is None:
            return
        maps = self._compute(torch.zeros(3, SAMPLE_SIDE, SAMPLE_SIDE, device=device), "fp32")
        per_pixel = sum(level.numel() for level in maps) / SAMPLE_SIDE**2
        size = per_pixel * (2 * views * training_pixels + 4 * validation_pixels)
        room = self.cache.room()
        rest = "" if size <= room else f" There is room for {decimal(room)} more; the rest is computed in every epoch."
        notice(
            f"The frozen features take about {decimal(int(size))} in {self.cache.folder}, which can be deleted at any "
            f"time.{rest} The branch trains on {views} fixed views of each image; to use the spec's random scales "
            "and crops instead, without a cache, set train.retention.cached_views to 0."
        )

    def _compute(self, image: Tensor, precision: str) -> list[Tensor]:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16
        # Autocast's cache would hand training a cast weight that has no gradient.
        autocast = torch.autocast(image.device.type, dtype, enabled=precision != "fp32", cache_enabled=False)
        with torch.no_grad(), evaluating(self.detector), autocast:
            return self.detector.frozen_features(image, self.depth)
