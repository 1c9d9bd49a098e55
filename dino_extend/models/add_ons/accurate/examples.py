"""The training images as frozen features, with their labels."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from dino_extend.core.batch import Targets
from dino_extend.models.add_ons.accurate.encoders import Features

MAX_KEPT_BYTES = 2 * 10**9
MAX_FITTED = 3000  # images; more would only fill the memory, as the probe has few weights


class Example(NamedTuple):
    """A training image, as a batch of one."""

    features: Features
    targets: Targets

    def to(self, device: torch.device) -> "Example":
        return Example(Features(*(part.to(device) for part in self.features)), self.targets.to(device))


class Examples:
    """By (image, view). Each is made when needed. The first are kept, as loading them takes longer than a step."""

    def __init__(self, make: Callable[[int, int], Example], images: int, views: int, device: torch.device) -> None:
        self._make, self.views, self._device = make, views, device
        self._fitted = range(0, images, 1 + images * views // MAX_FITTED)
        self._kept: dict[tuple[int, int], Example] = {}

    def __iter__(self) -> Iterator[Example]:
        """Those that the probe is fitted to."""
        return (self[image, view] for image in self._fitted for view in range(self.views))

    def __len__(self) -> int:
        return len(self._fitted) * self.views

    def __getitem__(self, key: tuple[int, int]) -> Example:
        if (example := self._kept.get(key)) is None:
            features, targets = self._make(*key).to(torch.device("cpu"))
            halves = Features(*(part.half() for part in features))
            # From fp16, a CPU would spend a third of a bf16 step on converting the patches.
            example = Example(halves._replace(boxes=features.boxes, patches=features.patches.bfloat16()), targets)
            if len(self._kept) * sum(part.nbytes for part in example.features) < MAX_KEPT_BYTES:
                self._kept[key] = example
        return example.to(self._device)
