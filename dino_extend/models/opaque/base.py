"""What the opaque bases share, and the extended model that has one."""

from abc import abstractmethod

import torch
from torch import Tensor

from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput
from dino_extend.core.errors import DinoExtendError
from dino_extend.models.opaque.canvas import Canvas, each_unpadded
from dino_extend.models.protocol import Base, Stage, check_inputs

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
