"""Contrastive denoising: extra training queries that start from disturbed true boxes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert


class NoisyQueries(NamedTuple):
    """`groups` groups, each T positives and then T negatives, T being the most boxes in one picture."""

    labels: Tensor  # (B, D)
    boxes: Tensor  # (B, D, 4)
    present: Tensor  # (B, D), false in the slots of pictures with fewer than T boxes
    groups: int

    def visibility(self, num_queries: int) -> Tensor:
        """Who may attend to whom, these queries first: a group is seen only by itself, as it holds the answers."""
        size = self.labels.shape[1]
        index = torch.arange(size + num_queries, device=self.labels.device)
        group = index // (size // self.groups)
        return (group[:, None] == group) | (index >= size)


@dataclass(frozen=True)
class Denoising:
    number: int = 100
    label_noise: float = 0.5
    box_noise: float = 1.0
    most_groups: int | None = None

    def queries(self, labels: Tensor, boxes: Tensor, present: Tensor, num_classes: int) -> NoisyQueries | None:
        """From targets padded to (B, T); None if there are none."""
        most_boxes = labels.shape[1]
        if most_boxes == 0 or self.number == 0:
            return None
        groups = max(1, self.number // most_boxes) if self.number >= 50 else 2 * self.number  # TAO's rule
        groups = min(groups, self.most_groups or groups)
        labels = labels.repeat(1, 2 * groups)
        replaced = torch.rand(labels.shape, device=labels.device) < self.label_noise / 2
        labels = torch.where(replaced, torch.randint_like(labels, num_classes), labels)
        boxes = self._disturb(boxes[:, None, None].repeat(1, groups, 2, 1, 1))
        return NoisyQueries(labels, boxes.flatten(1, 3), present.repeat(1, 2 * groups), groups)

    def _disturb(self, boxes: Tensor) -> Tensor:
        """(B, groups, 2, T, 4): corners move by up to half the box's size, or for negatives by half to all of it."""
        if self.box_noise == 0:
            return boxes
        distance = torch.rand_like(boxes)
        distance[:, :, 1] += 1
        direction = torch.randint_like(boxes, 2) * 2 - 1
        half_size = boxes[..., 2:].tile(2) / 2
        corners = box_convert(boxes, "cxcywh", "xyxy") + direction * distance * half_size * self.box_noise
        return box_convert(corners.clamp(0, 1), "xyxy", "cxcywh")
