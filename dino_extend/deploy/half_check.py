"""Judges a half-precision graph by its detections, since its numbers cannot be expected to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dino_extend.deploy.interface import OUTPUTS
from dino_extend.deploy.metadata import ExportMetadata
from dino_extend.deploy.samples import Samples
from dino_extend.deploy.session import Session
from dino_extend.evaluation.agreement import CONFIDENT, survivors
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.metrics import points, score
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

    @property
    def ok(self) -> bool:
        loss = (self.torch_mAP or 0) - (self.onnx_mAP or 0)
        return self.agreeing >= LEAST_AGREEMENT * self.confident and loss <= MOST_AP_LOSS

    def __str__(self) -> str:
        text = f"{self.agreeing} of {self.confident} confident detections agree on {self.pictures} pictures"
        if self.torch_mAP is None:
            return text
        return f"{text}; mAP is {points(self.onnx_mAP)}, and {points(self.torch_mAP)} in PyTorch"


def check_half(
    detector: Detector, model: "ModelProto", metadata: ExportMetadata, samples: Samples, count: int
) -> HalfCheck:
    """Both see the same tensors, so any difference is the precision's. `count` detections a picture are kept."""
    half = _InOnnx(detector, Session(model), metadata.added_background)
    full_found, half_found = (
        predict(each, samples.paths, metadata.preprocessing, count=count, progress=title)  # type: ignore[arg-type]
        for each, title in ((detector, "Running PyTorch"), (half, "Running FP16"))
    )
    kept = _kept(full_found, half_found) + _kept(half_found, full_found)
    mAPs = [
        None if samples.labelled is None else score(samples.labelled, found, detector.classes).mAP
        for found in (full_found, half_found)
    ]
    return HalfCheck(len(samples.paths), len(kept), sum(kept), *mAPs)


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


def _kept(first: Sequence[Detections], second: Sequence[Detections]) -> list[bool]:
    """For each confident detection of the first model, whether the second makes it too."""
    pairs = zip(first, second, strict=True)
    return [kept for mine, theirs in pairs for kept in survivors(mine.above(CONFIDENT), theirs).tolist()]
