"""Moves a distilled model's NMS from its post-processing into its outputs, where every runtime gets it."""

from dataclasses import replace

import torch
from torch import Tensor

from dino_extend.core.boxes import suppress_duplicates
from dino_extend.core.detections import DetectorOutput, QuerySet
from dino_extend.models import Detector


def needs_nms(query_sets: tuple[QuerySet, ...]) -> bool:
    return any(each.nms_columns for each in query_sets)


def with_nms_in_outputs(detector: Detector) -> Detector:
    """It makes the same detections. nvinfer's own NMS would act on every class, and by another rule."""
    return _WithNms(detector) if needs_nms(detector.query_sets) else detector


class _WithNms(Detector):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector, self.classes = detector, detector.classes
        self.query_sets = tuple(replace(each, nms_columns=()) for each in detector.query_sets)
        self.train(detector.training)

    def forward(self, images: Tensor, padding_mask: Tensor | None = None) -> DetectorOutput:
        return self._suppressed(self.detector(images, padding_mask), 0.0)

    def outputs_within(self, images: Tensor, margin: float) -> list[DetectorOutput]:
        outputs = self.detector.outputs_within(images, margin)
        return [self._suppressed(output, slack) for output in outputs for slack in (0, margin, -margin)]

    def _suppressed(self, output: DetectorOutput, slack: float) -> DetectorOutput:
        parts, start, count = [], 0, len(self.classes)
        for each in self.detector.query_sets:
            logits, boxes = (part[:, start : start + each.size] for part in output)
            if nms := each.nms_columns:
                # Gathers, since the ONNX exporter mistranslates an indexed assignment.
                lowered = suppress_duplicates(_columns(logits, list(nms)), boxes, slack)
                places = [count + nms.index(column) if column in nms else column for column in range(count)]
                logits = _columns(torch.cat([logits, lowered], dim=2), places)
            parts.append(logits)
            start += each.size
        return DetectorOutput(torch.cat(parts, dim=1), output.pred_boxes)


def _columns(logits: Tensor, columns: list[int]) -> Tensor:
    return logits.index_select(2, torch.tensor(columns, device=logits.device))
