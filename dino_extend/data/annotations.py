"""What every reader returns: one source's labels, still in the source's own categories."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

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
    """An image as the annotations describe it. The last two fields are LVIS's, as indices of categories."""

    id: Identifier
    file_name: str
    size: tuple[int, int] | None = None
    absent: tuple[int, ...] | None = None  # None: nothing is said; empty: nothing was checked
    not_exhaustive: tuple[int, ...] = ()


@dataclass(frozen=True)
class Boxes:
    images: np.ndarray  # (boxes,) index into the images
    categories: np.ndarray  # (boxes,) index into the categories
    corners: np.ndarray  # (boxes, 4) float64 left, top, right, bottom
    crowd: np.ndarray  # (boxes,) bool
    areas: np.ndarray  # (boxes,) as the file states them, else NaN

    def __len__(self) -> int:
        return len(self.images)

    def select(self, kept: np.ndarray) -> "Boxes":
        return Boxes(*(column[kept] for column in vars(self).values()))

    def moved_to(self, corners: np.ndarray) -> "Boxes":
        return replace(self, corners=corners)


@dataclass
class BoxList:
    """Collects boxes one at a time."""

    _values: list[float] = field(default_factory=list)

    def add(
        self, image: int, category: int, corners: tuple[float, ...], crowd: bool = False, area: float = np.nan
    ) -> None:
        self._values += (image, category, *corners, crowd, area)

    def finish(self) -> Boxes:
        table = np.array(self._values, dtype=np.float64).reshape(-1, 8)
        images, categories = table[:, :2].astype(np.int64).T
        return Boxes(images, categories, table[:, 2:6], table[:, 6] > 0, table[:, 7])


@dataclass(frozen=True)
class Annotations:
    origin: Path | str  # the file or folder that was read, or words for a FiftyOne source
    format: str
    categories: list[Category]
    images: list[ImageRecord]
    boxes: Boxes

    @cached_property
    def box_counts(self) -> np.ndarray:
        """(categories,) boxes per category, excluding crowds."""
        return np.bincount(self.boxes.categories[~self.boxes.crowd], minlength=len(self.categories))
