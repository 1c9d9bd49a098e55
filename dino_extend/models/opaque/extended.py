"""An opaque base with add-ons."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.detections import DetectorOutput, QuerySet
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.extended import Extended
from dino_extend.models.opaque.base import OpaqueBase
from dino_extend.models.opaque.canvas import each_unpadded
from dino_extend.models.protocol import Base, Losses, LossOptions, check_inputs
from dino_extend.spec import ModelSpec


class ExtendedOpaque(Extended):
    """Its add-ons train and run on the base's canvas, and their boxes are moved back to the image."""

    base: OpaqueBase

    def __init__(self, base: Base, *others: Any) -> None:
        sets = base.query_sets  # there are several in a graph that holds add-ons of its own
        nms_columns = tuple(column for each in sets for column in each.nms_columns)
        base.query_sets = (QuerySet(sum(each.size for each in sets), tuple(range(len(base.classes))), nms_columns),)
        super().__init__(base, *others)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        check_inputs(images, padding_mask)
        if padding_mask is not None:
            return each_unpadded(self.forward, images, padding_mask)
        canvases, frame = self.base.canvas(images)
        return frame.in_image(self.on_canvas(canvases))

    def on_canvas(self, canvases: Tensor) -> DetectorOutput:
        return super().forward(canvases)

    def give_examples(self, load: Callable[[int, int], Batch], images: int, views: int) -> list[AccurateAddOn]:
        return super().give_examples(lambda image, view: self.base.canvas.of_batch(load(image, view)), images, views)

    def loss(self, batch: Batch, settings: ModelSpec, options: LossOptions) -> Losses:
        return super().loss(self.base.canvas.of_batch(batch), settings, options)
