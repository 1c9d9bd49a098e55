"""What every reader returns: one source's labels, still in the source's own categories."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

Identifier = int | float | str


@dataclass(frozen=True)
class Category:
    id: Identifier
    name: str
    position: float | None = None  # its place in id order; None if the ids have no order
    is_parent: bool = False  # other categories name it as their supercategory


@dataclass(frozen=True)
class ImageRecord:
    """An image as the annotations describe it. `absent` and `not_exhaustive` are LVIS's, as category indices."""

    id: Identifier
    file_name: str
    size: tuple[int, int] | None = None
    absent: tuple[int, ...] | None = None  # None: nothing is said; empty: nothing was checked
    not_exhaustive: tuple[int, ...] = ()
    subset: str | None = None  # the split that the file itself puts it in, as a CVAT project's does
    has_bad_label: bool = False  # one that could not be read as a box

    def with_categories_at(self, moved: Mapping[int, int]) -> "ImageRecord":
        """`moved` has the new index of each category that stays."""

        def move(categories: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(moved[category] for category in categories if category in moved)

        return replace(self, absent=self.absent and move(self.absent), not_exhaustive=move(self.not_exhaustive))


@dataclass(frozen=True)
class Boxes:
    images: np.ndarray  # (boxes,) index into the images
    categories: np.ndarray  # (boxes,) index into the categories
    corners: np.ndarray  # (boxes, 4) float64 left, top, right, bottom
    crowd: np.ndarray  # (boxes,) bool
    areas: np.ndarray  # (boxes,) as the file states them, else NaN
    model_labelled: np.ndarray  # (boxes,) bool
    scores: np.ndarray  # (boxes,) that model's, else NaN

    def __len__(self) -> int:
        return len(self.images)

    def select(self, kept: np.ndarray) -> "Boxes":
        return Boxes(*(column[kept] for column in vars(self).values()))

    def moved_to(self, corners: np.ndarray) -> "Boxes":
        return replace(self, corners=corners)

    def provenance(self, index: int) -> dict[str, Any]:
        """The COCO fields that keep a model's box marked as such when it is written again."""
        if not self.model_labelled[index]:
            return {}
        return {"model_labelled": True} | ({"score": self.scores[index]} if np.isfinite(self.scores[index]) else {})


@dataclass
class BoxList:
    """Collects boxes one at a time."""

    _values: list[float] = field(default_factory=list)

    def add(
        self,
        image: int,
        category: int,
        corners: tuple[float, ...],
        crowd: bool = False,
        area: float = np.nan,
        model_labelled: bool = False,
        score: float = np.nan,
    ) -> None:
        self._values += (image, category, *corners, crowd, area, model_labelled, score)

    def finish(self) -> Boxes:
        table = np.array(self._values, dtype=np.float64).reshape(-1, 10)
        images, categories = table[:, :2].astype(np.int64).T
        return Boxes(images, categories, table[:, 2:6], table[:, 6] > 0, table[:, 7], table[:, 8] > 0, table[:, 9])


@dataclass(frozen=True)
class Annotations:
    origin: Path | str  # the file or folder that was read, or words for a FiftyOne source
    format: str
    categories: list[Category]
    images: list[ImageRecord]
    boxes: Boxes

    def select_images(self, kept: np.ndarray) -> "Annotations":
        """`kept` is (images,) bool."""
        boxes = self.boxes.select(kept[self.boxes.images])
        images = list(compress(self.images, kept))
        return replace(self, images=images, boxes=replace(boxes, images=(kept.cumsum() - 1)[boxes.images]))

    @cached_property
    def box_counts(self) -> np.ndarray:
        """(categories,) boxes per category, excluding crowds."""
        return np.bincount(self.boxes.categories[~self.boxes.crowd], minlength=len(self.categories))
