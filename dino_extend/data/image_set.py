"""Images and their boxes after the dataset's category ids have been mapped to class ids."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np
from PIL import Image

from dino_extend.data.images import open_image


class Coverage(IntEnum):
    """What an image's labels say about one class."""

    UNLABELLED = 0  # the image was not labelled for this class
    INCOMPLETE = 1  # its boxes are right, but some objects have none
    COMPLETE = 2  # no box means no object


@dataclass(frozen=True)
class ImageSet:
    """Flat arrays rather than an object per box, so that loader workers share the memory."""

    encoded_paths: np.ndarray  # (images,) bytes, from os.fsencode
    sizes: np.ndarray  # (images, 2) int64 width and height, after EXIF rotation
    coverage: np.ndarray  # (images, classes) uint8 Coverage
    starts: np.ndarray  # (images + 1,) int64; image i owns boxes starts[i]:starts[i + 1]
    boxes: np.ndarray  # (boxes, 4) float32 left, top, right, bottom in pixels
    class_ids: np.ndarray  # (boxes,) int64
    crowd: np.ndarray  # (boxes,) bool; an ignore region, which is neither object nor background

    def __len__(self) -> int:
        return len(self.encoded_paths)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.encoded_paths[index]))

    def paths(self) -> list[Path]:
        return [self.path(index) for index in range(len(self))]

    def open(self, index: int) -> Image.Image:
        return open_image(self.path(index))

    def span(self, index: int) -> slice:
        """Where image `index` has its entries in `boxes`, `class_ids` and `crowd`."""
        return slice(self.starts[index], self.starts[index + 1])

    def owners(self) -> np.ndarray:
        """(boxes,) the index of each box's image."""
        return np.arange(len(self)).repeat(np.diff(self.starts))

    def box_counts(self) -> np.ndarray:
        """(classes,) boxes per class, excluding crowds."""
        return np.bincount(self.class_ids[~self.crowd], minlength=self.coverage.shape[1])

    def typical_size(self) -> tuple[int, int] | None:
        """(width, height) of the image with the median aspect ratio."""
        sizes = sorted(filter(all, self.sizes.tolist()), key=lambda size: size[0] / size[1])
        return tuple(sizes[len(sizes) // 2]) if sizes else None

    def select(self, indices: Sequence[int] | np.ndarray) -> "ImageSet":
        chosen = np.asarray(indices, dtype=np.int64)
        counts = np.diff(self.starts)[chosen]
        starts = np.concatenate([[0], counts.cumsum()])
        kept = np.repeat(self.starts[chosen] - starts[:-1], counts) + np.arange(starts[-1])
        per_image = (self.encoded_paths[chosen], self.sizes[chosen], self.coverage[chosen])
        return ImageSet(*per_image, starts, self.boxes[kept], self.class_ids[kept], self.crowd[kept])

    def with_classes(self, class_ids: Sequence[int]) -> "ImageSet":
        """Without the other classes' boxes."""
        kept = np.isin(self.class_ids, class_ids)
        starts = np.concatenate([[0], kept.cumsum()])[self.starts]
        return replace(
            self, starts=starts, boxes=self.boxes[kept], class_ids=self.class_ids[kept], crowd=self.crowd[kept]
        )

    @staticmethod
    def empty(num_classes: int) -> "ImageSet":
        per_image = np.zeros(0, bytes), np.zeros((0, 2), np.int64), np.zeros((0, num_classes), np.uint8)
        per_box = np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool)
        return ImageSet(*per_image, np.zeros(1, np.int64), *per_box)

    @staticmethod
    def join(sets: Sequence["ImageSet"]) -> "ImageSet":
        counts = np.concatenate([np.diff(part.starts) for part in sets])
        names = ("encoded_paths", "sizes", "coverage", "boxes", "class_ids", "crowd")
        columns = {name: np.concatenate([getattr(part, name) for part in sets]) for name in names}
        return ImageSet(starts=np.concatenate([[0], counts.cumsum()]), **columns)
