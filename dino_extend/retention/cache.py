"""The cache of what is frozen while an add-on trains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dino_extend.retention.disk_cache import Cache, content_key


@dataclass(frozen=True)
class FeatureCache:
    """A `Memo`: runs a frozen function once per image. Its result is the same whether or not it was stored."""

    model_key: str
    cache: Cache
    precision: str | None  # training's, whose results are stored in fp16; None for fp32 throughout

    def __call__(self, name: str, image: Tensor, compute: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
        pixels, device = image.cpu().contiguous().numpy(), image.device
        key = content_key(self.model_key, name, self.precision, device.type, pixels.shape, pixels.data)
        stored = self.cache.get("features", key)
        if stored is None:
            half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision or "")
            with torch.no_grad(), torch.autocast(device.type, half, enabled=half is not None):
                results = compute(image)
            dtype = torch.float16 if self.precision else torch.float32
            limit = torch.finfo(dtype).max
            stored = {str(at): one.float().clamp(-limit, limit).to("cpu", dtype) for at, one in enumerate(results)}
            self.cache.put("features", key, stored)
        return [stored[str(index)].to(device).float() for index in range(len(stored))]
