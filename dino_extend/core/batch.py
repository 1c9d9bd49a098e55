"""Training batches and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Labels(NamedTuple):
    """One image's boxes: ground truth and pseudo-labels."""

    boxes: Tensor  # (n, 4) left, top, right, bottom
    class_ids: Tensor  # (n,)
    scores: Tensor  # (n,) the teacher's confidence; shown to users, and never read by the loss
    is_pseudo: Tensor  # (n,) bool
    ignored: Tensor  # (n,) bool; an ignore region, which is a crowd or an uncertain pseudo-label

    def where(self, kept: Tensor) -> "Labels":
        return Labels(*(column[kept] for column in self))


class PaddedBoxes(NamedTuple):
    """Boxes of a batch, padded to T, the largest number in any one image."""

    boxes: Tensor  # (B, T, 4) centre x, centre y, width, height in 0..1
    class_ids: Tensor  # (B, T)
    scores: Tensor  # (B, T)
    is_pseudo: Tensor  # (B, T) bool
    present: Tensor  # (B, T) bool; false on padding


class Targets(NamedTuple):
    objects: PaddedBoxes
    counts: list[int]  # objects in each image, kept on the host for the matcher
    ignored: PaddedBoxes
    exhaustive: Tensor  # (B, C) whether the class is exhaustively labelled, so the rest is background

    def to(self, device: torch.device, non_blocking: bool = False) -> "Targets":
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        objects, ignored = (PaddedBoxes(*map(moved, kind)) for kind in (self.objects, self.ignored))
        return Targets(objects, self.counts, ignored, moved(self.exhaustive))

    def of_images(self, chosen: list[int]) -> "Targets":
        objects, ignored = (PaddedBoxes(*(column[chosen] for column in kind)) for kind in (self.objects, self.ignored))
        return Targets(objects, [self.counts[image] for image in chosen], ignored, self.exhaustive[chosen])

    def of_classes(self, class_ids: Sequence[int | None]) -> "Targets":
        """With only these classes, numbered in this order. None stands for a class that is absent everywhere."""
        count = self.exhaustive.shape[1]
        places = [class_ids.index(class_id) if class_id in class_ids else -1 for class_id in range(count)]
        columns = [count if class_id is None else class_id for class_id in class_ids]
        (objects, counts), (ignored, _) = (_renumbered(kind, places) for kind in (self.objects, self.ignored))
        return Targets(objects, counts, ignored, F.pad(self.exhaustive, (0, 1), value=True)[:, columns])


class Sample(NamedTuple):
    image: Tensor  # (3, H, W), normalised
    labels: Labels  # boxes as in PaddedBoxes
    exhaustive: Tensor  # (C,)
    path: str


@dataclass
class Batch:
    images: Tensor  # (B, 3, H, W)
    padding_mask: Tensor | None  # (B, H, W), or None if the images are of one size
    targets: Targets
    paths: list[str]
    seed: int  # for the step's own random draws
    unreadable: dict[str, str]  # path -> why it was replaced by another image
    indices: Sequence[int] = ()  # of its images among the training images

    def to(self, device: torch.device, non_blocking: bool = True) -> "Batch":
        images, mask = (
            one if one is None else one.to(device, non_blocking=non_blocking)
            for one in (self.images, self.padding_mask)
        )
        return replace(
            self, images=cast(Tensor, images), padding_mask=mask, targets=self.targets.to(device, non_blocking)
        )

    def of_images(self, chosen: list[int]) -> "Batch":
        mask = None if self.padding_mask is None else self.padding_mask[chosen]
        paths = [self.paths[image] for image in chosen]
        return Batch(self.images[chosen], mask, self.targets.of_images(chosen), paths, self.seed, self.unreadable)

    def pin_memory(self) -> "Batch":
        self.images = self.images.pin_memory()
        return self


def collate(samples: Sequence[Sample], seed: int = 0, unreadable: dict[str, str] | None = None) -> Batch:
    """Pads with zeros at the bottom and right, to the largest image."""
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


def unpadded(images: Tensor, padding_mask: Tensor | None) -> list[Tensor]:
    """Each (3, H, W) image of a batch, at its own size."""
    if padding_mask is None:
        return list(images)
    heights, widths = (~padding_mask[:, :, 0]).sum(1).tolist(), (~padding_mask[:, 0]).sum(1).tolist()
    return [image[:, :height, :width] for image, height, width in zip(images, heights, widths, strict=True)]


def join_labels(images: Sequence[Labels], exhaustive: Tensor) -> Targets:
    objects = [labels.where(~labels.ignored) for labels in images]
    ignored = [labels.where(labels.ignored) for labels in images]
    return Targets(_pad(objects), [len(labels.class_ids) for labels in objects], _pad(ignored), exhaustive)


def _pad(images: Sequence[Labels]) -> PaddedBoxes:
    return PaddedBoxes(
        # Padding is a box with an area, so that masked-out overlaps stay finite.
        pad_sequence([labels.boxes for labels in images], batch_first=True, padding_value=0.5),
        pad_sequence([labels.class_ids for labels in images], batch_first=True),
        pad_sequence([labels.scores for labels in images], batch_first=True),
        pad_sequence([labels.is_pseudo for labels in images], batch_first=True),
        pad_sequence([torch.ones_like(labels.is_pseudo) for labels in images], batch_first=True),
    )


def _renumbered(boxes: PaddedBoxes, places: list[int]) -> tuple[PaddedBoxes, list[int]]:
    """Without the boxes whose class has the place -1, and how many are left in each image."""
    class_ids = boxes.class_ids.new_tensor(places)[boxes.class_ids]
    boxes = boxes._replace(class_ids=class_ids.clamp(min=0), present=boxes.present & (class_ids >= 0))
    counts = boxes.present.sum(1).tolist()
    order = boxes.present.byte().argsort(dim=1, descending=True, stable=True)[:, : max(counts)]
    return PaddedBoxes(*(column[torch.arange(len(order))[:, None], order] for column in boxes)), counts
