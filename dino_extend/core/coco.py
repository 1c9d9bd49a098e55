"""Writing COCO annotations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dino_extend.core.files import write_json


class CocoWriter:
    """Collects a COCO dataset. `categories` maps ids to names, and keyword `fields` are copied into an entry."""

    def __init__(self, categories: Mapping[int, str], description: str | None = None, **fields: Any) -> None:
        self._info = fields if description is None else {"description": description, **fields}
        self._categories = [{"id": category_id, "name": name} for category_id, name in categories.items()]
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add_image(self, image_id: int | float | str, **fields: Any) -> None:
        """Files need `file_name`, `width` and `height`. Evaluation in memory needs only the id."""
        self._images.append({"id": image_id, **fields})

    def add_box(
        self,
        image_id: int | float | str,
        category_id: int,
        bbox: Sequence[float],
        *,
        area: float | None = None,
        iscrowd: bool = False,
        **fields: Any,
    ) -> None:
        """`bbox` is left, top, width and height in pixels. `area` defaults to the box's."""
        self._annotations.append(
            {
                "id": len(self._annotations) + 1,  # pycocotools scores a match with id 0 as a miss
                "image_id": image_id,
                "category_id": category_id,
                "bbox": bbox,
                "area": bbox[2] * bbox[3] if area is None else area,
                "iscrowd": int(iscrowd),
                **fields,
            }
        )

    def to_json(self) -> dict[str, Any]:
        info = {"info": self._info} if self._info else {}
        return {**info, "categories": self._categories, "images": self._images, "annotations": self._annotations}

    def write(self, path: Path) -> None:
        write_json(path, self.to_json(), indent=None)
