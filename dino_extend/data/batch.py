"""What a training step is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Labels(NamedTuple):
    """One picture's boxes, real and model-made."""

    boxes: Tensor  # (n, 4) left, top, right, bottom
    rows: Tensor  # (n,)
    scores: Tensor  # (n,) 1 for a real box, else the old model's score
    ignored: Tensor  # (n,) neither object nor background: a crowd if real, else a doubtful box

    def where(self, kept: Tensor) -> "Labels":
        return Labels(*(column[kept] for column in self))


class PaddedBoxes(NamedTuple):
    """Boxes of a batch, padded to the most, T, that one picture has."""

    boxes: Tensor  # (B, T, 4) centre x, centre y, width, height in 0..1
    rows: Tensor  # (B, T)
    scores: Tensor  # (B, T) as in Labels, and 0 on padding

    @property
    def present(self) -> Tensor:
        return self.scores > 0

    @property
    def real(self) -> Tensor:
        return self.scores == 1


class Targets(NamedTuple):
    objects: PaddedBoxes
    counts: list[int]  # objects in each picture, kept on the host for the matcher
    ignored: PaddedBoxes
    exhaustive: Tensor  # (B, C) whether, for this class, what has no box is background


class Sample(NamedTuple):
    image: Tensor  # (3, H, W), normalised
    labels: Labels  # boxes as in PaddedBoxes
    exhaustive: Tensor  # (C,)
    path: str


@dataclass
class Batch:
    images: Tensor  # (B, 3, H, W)
    padding_mask: Tensor | None  # (B, H, W), or None if the pictures are of one size
    targets: Targets
    paths: list[str]
    seed: int  # for the step's own random draws
    unreadable: dict[str, str]  # path -> why another picture took its place

    def pin_memory(self) -> "Batch":
        self.images = self.images.pin_memory()
        return self


def collate(samples: Sequence[Sample], seed: int = 0, unreadable: dict[str, str] | None = None) -> Batch:
    """Pads with zeros at the bottom and right, to the largest picture."""
    sizes = [sample.image.shape[1:] for sample in samples]
    height, width = map(max, zip(*sizes, strict=True))
    images = torch.zeros(len(samples), 3, height, width)
    padding = torch.ones(len(samples), height, width, dtype=torch.bool)
    for index, (sample, (h, w)) in enumerate(zip(samples, sizes, strict=True)):
        images[index, :, :h, :w] = sample.image
        padding[index, :h, :w] = False
    targets = join_labels([sample.labels for sample in samples], torch.stack([sample.exhaustive for sample in samples]))
    paths = [sample.path for sample in samples]
    return Batch(images, padding if len(set(sizes)) > 1 else None, targets, paths, seed, unreadable or {})


def join_labels(pictures: Sequence[Labels], exhaustive: Tensor) -> Targets:
    objects = [labels.where(~labels.ignored) for labels in pictures]
    ignored = [labels.where(labels.ignored) for labels in pictures]
    return Targets(_pad(objects), [len(labels.rows) for labels in objects], _pad(ignored), exhaustive)


def _pad(pictures: Sequence[Labels]) -> PaddedBoxes:
    return PaddedBoxes(
        # Padding is a box with an area, so that masked-out overlaps stay finite.
        pad_sequence([labels.boxes for labels in pictures], batch_first=True, padding_value=0.5),
        pad_sequence([labels.rows for labels in pictures], batch_first=True),
        pad_sequence([labels.scores for labels in pictures], batch_first=True),
    )
