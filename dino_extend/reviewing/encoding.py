"""The accurate add-on's frozen features of an image, under the keys with which training caches them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.images import open_image
from dino_extend.models.add_ons.accurate.encoders import Encoders, Features
from dino_extend.retention.cache import FeatureCache


@dataclass(frozen=True)
class Encoding:
    encoders: Encoders
    preprocessing: Preprocessing  # the model's, since an add-on sees the model's input
    memo: FeatureCache

    @property
    def device(self) -> torch.device:
        return self.encoders.norm.weight.device

    def __call__(self, path: Path) -> Features:
        """As a batch of one, without the patches and pixels, which only the refiner reads."""
        size = self.preprocessing
        image = size.to_rgb(size(open_image(path, size.deep_pixels)).to(self.device))
        boxes, embeddings, descriptors, *_ = self.memo(self.encoders.key, image, lambda one: self.encoders(one[None]))
        return Features(boxes, embeddings, descriptors, torch.empty(0), torch.empty(0))
