"""A whole detector as an add-on, so that two models which were trained apart make one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dino_extend.core.batch import Batch
from dino_extend.core.boxes import suppress_duplicates
from dino_extend.core.detections import DetectorOutput
from dino_extend.core.free_sizes import input_size, size_of
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.resizing import resized
from dino_extend.models.add_ons.interface import AddOn
from dino_extend.models.protocol import Base, Detector, Losses
from dino_extend.spec import ModelSpec


class DetectorAddOn(AddOn):
    """Its one feature is the model's input, as RGB in 0..1."""

    def __init__(self, detector: Detector, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.detector, self.preprocessing = detector.requires_grad_(False), preprocessing
        self.stage, self.num_queries = None, sum(each.size for each in detector.query_sets)

    def detect(self, images: Tensor, features: Sequence[Tensor], padding_mask: Tensor | None = None) -> DetectorOutput:
        size = input_size(self.preprocessing, *size_of(images))
        logits, boxes = self.detector(self.preprocessing.standardise(resized(features[0], size)))
        if columns := [column for each in self.detector.query_sets for column in each.nms_columns]:
            has_nms = torch.tensor([column in columns for column in range(logits.shape[2])], device=logits.device)
            logits = torch.where(has_nms, suppress_duplicates(logits, boxes), logits)
        return DetectorOutput(logits, boxes)

    def suppress(self, logits: Tensor, boxes: Tensor, slack: float) -> Tensor:
        """It keeps its own post-processing, which `detect` has applied."""
        return logits

    def loss(self, batch: Batch, features: Sequence[Sequence[Tensor]], settings: ModelSpec, base: Base) -> Losses:
        raise TypeError("A detector trains on its own, and never as an add-on.")
