"""Judges a half-precision graph by its detections, since its numbers cannot be expected to match."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dino_extend.classes import short_list
from dino_extend.deploy.interface import OUTPUTS
from dino_extend.deploy.metadata import ExportMetadata
from dino_extend.deploy.samples import Samples, without_labels
from dino_extend.deploy.session import Session
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE, measure_gap
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.predict import predict
from dino_extend.model import Detector
from dino_extend.model.detector import FILLER_LOGIT, DetectorOutput

if TYPE_CHECKING:
    from onnx import ModelProto

LEAST_AGREEMENT = 0.95
MOST_AP_LOSS = 0.01


@dataclass(frozen=True)
class HalfCheck:
    pictures: int
    confident: int  # detections of either model
    agreeing: int  # those of them that the other makes too
    torch_mAP: float | None  # None without labels
    onnx_mAP: float | None
    harmed: tuple[str, ...]  # classes that lose much, which the totals can hide

    @property
    def ok(self) -> bool:
        loss = (self.torch_mAP or 0) - (self.onnx_mAP or 0)
        return self.agreeing >= LEAST_AGREEMENT * self.confident and loss <= MOST_AP_LOSS and not self.harmed

    def __str__(self) -> str:
        parts = [f"{self.agreeing} of {self.confident} confident detections agree on {self.pictures} pictures"]
        if self.torch_mAP is not None:
            parts.append(f"mAP is {points(self.onnx_mAP)}, and {points(self.torch_mAP)} in PyTorch")
        if self.harmed:
            parts.append(f"much is lost in {short_list(self.harmed)}")
        return "; ".join(parts)


def check_half(
    detector: Detector, model: "ModelProto", metadata: ExportMetadata, samples: Samples, count: int
) -> HalfCheck:
    """Both see the same tensors, so any difference is the precision's. `count` detections a picture are kept."""
    in_onnx = _InOnnx(detector, Session(model), metadata.added_background)
    full, half = (
        predict(each, samples.paths, metadata.preprocessing, count=count, progress=title)  # type: ignore[arg-type]
        for each, title in ((detector, "Running PyTorch"), (in_onnx, "Running FP16"))
    )
    images = samples.labelled or without_labels(samples.paths, len(detector.classes))
    gap = measure_gap(images, detector.classes, full, half, rough=True)
    there, back = gap.total, measure_gap(images, detector.classes, half, full, rough=True).total
    harmed = tuple(entry.name for entry in gap.per_class if not entry.within(DEFAULT_TOLERANCE))
    confident, agreeing = there.compared + back.compared, there.agreeing + back.agreeing
    return HalfCheck(len(images), confident, agreeing, there.expected_ap, there.found_ap, harmed)


class _InOnnx(nn.Module):
    """The detector, with the graph doing its forward pass."""

    def __init__(self, detector: Detector, session: Session, added_background: bool) -> None:
        super().__init__()
        self.detector, self.session, self.first_column = detector, session, int(added_background)
        self.select = detector.select

    def forward(self, images: Tensor) -> DetectorOutput:
        outputs = self.session(images)
        logits, boxes = (outputs[name] for name in OUTPUTS)
        # After an overflow there are NaNs, which count as finding nothing.
        return DetectorOutput(logits[..., self.first_column :].nan_to_num(FILLER_LOGIT), boxes.nan_to_num())
