"""What `predict` returns for an image or a video frame."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dino_extend.core.detections import Detections, coco_boxes
from dino_extend.core.display import Displayed, Figure, Table
from dino_extend.core.errors import DinoExtendError, require
from dino_extend.core.files import printable
from dino_extend.core.findings import counted
from dino_extend.data.images import open_image
from dino_extend.evaluation.drawing import draw_detections
from dino_extend.evaluation.report import thumbnail_url

ROWS_SHOWN = 10


@dataclass(frozen=True, eq=False)
class Prediction(Detections, Displayed):
    """One image's detections, best first. A mask or a slice selects some: `found[found.scores > 0.8]`."""

    classes: Sequence[str] = field(repr=False)  # the model's, by class id
    size: tuple[int, int]  # the upright image's width and height
    source: Path | Image.Image = field(repr=False)  # a file is not kept open, so that a long list stays small
    frame: int | None = None  # in a video, from 0
    time: float | None = None  # in a video, in seconds

    def __getitem__(self, chosen: np.ndarray | slice) -> Any:
        if isinstance(chosen, int | np.integer):
            raise DinoExtendError(
                f"One image gives one prediction, and not a list, so it needs no [{chosen}]. "
                "For one of its detections, take a slice such as found[:1], or found.boxes[0]."
            )
        return super().__getitem__(chosen)

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[index : index + 1] for index in range(len(self)))

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[class_id] for class_id in self.labels]

    @property
    def image(self) -> Image.Image:
        """The upright RGB image that the boxes refer to."""
        return open_image(self.source) if isinstance(self.source, Path) else self.source

    def plot(self) -> Image.Image:
        """A copy of the image with the boxes drawn on it."""
        return draw_detections(self.image, self, self.classes)

    def to_supervision(self) -> Any:
        """As `supervision.Detections`, with the names in `data["class_name"]`."""
        return require("supervision").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def to_fiftyone(self) -> Any:
        """As `fiftyone.Detections`, for a field of a sample or a frame."""
        fiftyone = require("fiftyone")
        entries = zip(self.names, coco_boxes(self.boxes / (self.size * 2)), self.scores.tolist(), strict=True)
        return fiftyone.Detections(
            detections=[fiftyone.Detection(label=name, bounding_box=box, confidence=p) for name, box, p in entries]
        )

    def to_json(self) -> list[dict[str, Any]]:
        """As in the files of `inference`."""
        return [
            {"class": self.classes[class_id], "row": class_id, "score": score, "box": box}
            for box, score, class_id in self.entries()
        ]

    def _paragraphs(self) -> list[object]:
        title = "{} in {} x {} pixels".format(counted(len(self), "detection"), *self.size)
        rows = [
            (self.classes[class_id], f"{score:.2f}", *map(round, box))
            for box, score, class_id in self[:ROWS_SHOWN].entries()
        ]
        more = f"and {len(self) - len(rows)} more" if len(self) > len(rows) else ""
        return [Table(["Class", "Score", "Left", "Top", "Right", "Bottom"], rows, title, more) if rows else title]

    def _figures(self) -> list[Figure]:
        caption = printable(self.source.name) if isinstance(self.source, Path) else ""
        with suppress(DinoExtendError):  # a result can outlive its file
            return [Figure(caption, [thumbnail_url(self.plot())])]
        return []
