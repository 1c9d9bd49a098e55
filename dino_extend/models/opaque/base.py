"""What the opaque bases share, and the extended model that has one."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput, QuerySet
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.add_ons.accurate import AccurateAddOn
from dino_extend.models.extended import Extended
from dino_extend.models.opaque.canvas import Canvas, each_unpadded
from dino_extend.models.protocol import Base, Losses, LossOptions, Stage, check_inputs
from dino_extend.spec import ModelSpec

MAX_DETECTIONS = 300  # as Ultralytics' clients keep


class OpaqueBase(Base):
    """It has no parameters, and runs where it is, whatever device its inputs and outputs are on."""

    canvas: Canvas
    can_be_traced = False

    @abstractmethod
    def detect(self, canvases: Tensor) -> tuple[DetectorOutput, list[Tensor]]:
        """With any maps that it has been asked to show."""

    def forward_with_maps(
        self, images: Tensor, padding_mask: Tensor | None = None
    ) -> tuple[DetectorOutput, dict[Stage, list[Tensor]]]:
        check_inputs(images, padding_mask)
        if torch.jit.is_tracing() and not self.can_be_traced:  # which would take its outputs for constants
            raise DinoExtendError(
                "This model has an ONNX file as an add-on, which joins only another ONNX file. Export the base alone, "
                "and then run `dino-extend combine BASE.onnx ADD_ON.onnx -o BOTH.onnx`."
            )
        if padding_mask is not None:
            return each_unpadded(self.forward, images, padding_mask), {}
        canvases, frame = self.canvas(images)
        output, maps = self.detect(canvases)
        return frame.in_image(DetectorOutput(*(part.to(images.device) for part in output))), {
            "backbone": [level.to(images) for level in maps]
        }

    def feature_maps(self, images: Tensor, stage: Stage) -> list[Tensor]:
        return self.forward_with_maps(images)[1][stage]


def as_queries(boxes: Tensor, scores: Tensor, labels: Tensor, size: int, num_classes: int) -> DetectorOutput:
    """One image's best detections as `size` queries of one class each. The other queries detect nothing."""
    best = scores.argsort(descending=True, stable=True)[:size]
    best = best[scores[best] > 0]
    logits, padded = torch.full((size, num_classes), FILLER_LOGIT), torch.zeros(size, 4)
    logits[torch.arange(len(best)), labels[best]] = scores[best].double().logit().clamp(FILLER_LOGIT, 50).float()
    padded[: len(best)] = boxes[best]
    return DetectorOutput(logits[None], padded[None])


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
