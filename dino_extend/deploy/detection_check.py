"""Whether an export makes the detections that PyTorch makes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from dino_extend.core.classes import short_list
from dino_extend.core.detections import FILLER_LOGIT, Detections, DetectorOutput
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.deploy.end_to_end import WholeFile
from dino_extend.deploy.metadata import OUTPUTS
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE, FEW_BOXES, measure_gap
from dino_extend.evaluation.metrics import points
from dino_extend.models import Detector

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_PIXEL_ERROR = 0.5  # the mean, in levels of 255. Runtimes round a resized pixel differently, by one level


class Limits(NamedTuple):
    agreement: float  # the least share of the confident detections
    ap_loss: float  # in points
    is_noisy: bool = False  # every score moves, as under another input size, so a few detections prove nothing

    def __str__(self) -> str:
        return f"{self.agreement:.0%} must agree, and mAP may fall by {self.ap_loss:g}"


ROUNDING = Limits(0.95, 1)
SLIGHT = Limits(0.9, 2, is_noisy=True)
RESIZING = Limits(0.8, 5, is_noisy=True)


@dataclass(frozen=True)
class DetectionCheck:
    images: int
    confident: int  # detections of either model
    agreeing: int  # those of them that the other makes too
    torch_mAP: float | None  # None without labels
    onnx_mAP: float | None
    harmed: tuple[str, ...]  # classes with a large loss, which the totals can hide
    boxes: int = 0  # labelled ones
    limits: Limits = ROUNDING

    @property
    def ok(self) -> bool:
        return self.within(self.limits)

    def within(self, limits: Limits) -> bool:
        lost, may_lose = (
            self.confident - self.agreeing,
            max((1 - limits.agreement) * self.confident, 2 * limits.is_noisy),
        )
        allowance = max(1, FEW_BOXES / max(self.boxes, 1)) if limits.is_noisy else 1
        loss = 100 * ((self.torch_mAP or 0) - (self.onnx_mAP or 0))
        return lost <= may_lose and loss <= limits.ap_loss * allowance and not self.harmed

    def __str__(self) -> str:
        parts = [f"{self.agreeing} of {self.confident} confident detections agree on {counted(self.images, 'image')}"]
        if self.torch_mAP is not None:
            parts.append(f"mAP is {points(self.onnx_mAP)}, and {points(self.torch_mAP)} in PyTorch")
        if self.harmed:
            parts.append(f"the loss is large in {short_list(self.harmed)}")
        return "; ".join(parts)


def compare(
    images: ImageSet,
    classes: Sequence[str],
    in_torch: Sequence[Detections],
    in_onnx: Sequence[Detections],
    limits: Limits,
) -> DetectionCheck:
    gap = measure_gap(images, classes, in_torch, in_onnx, rough=True)
    there, back = gap.total, measure_gap(images, classes, in_onnx, in_torch, rough=True).total
    judged = (entry for entry in gap.per_class if not limits.is_noisy or entry.compared >= FEW_BOXES)
    harmed = tuple(entry.name for entry in judged if not entry.within(DEFAULT_TOLERANCE))
    confident, agreeing = there.compared + back.compared, there.agreeing + back.agreeing
    aps = there.expected_ap, there.found_ap
    return DetectionCheck(len(images), confident, agreeing, *aps, harmed, there.boxes, limits)


def run_whole(model: "ModelProto", images: Iterable[Image.Image], preprocessing: Preprocessing) -> list[Detections]:
    """The detections of an end-to-end graph. Raises if it prepares an image otherwise than `preprocessing` does."""
    whole, found = WholeFile(model), []
    levels = 255 * torch.tensor(preprocessing.std)[:, None, None]
    for image in images:
        (detections, given), wanted = whole(image), preprocessing(image)
        if given.shape != wanted.shape or not ((given - wanted).abs() * levels).mean() <= MAX_PIXEL_ERROR:
            raise DinoExtendError(
                "The graph resizes or normalises an image of {} x {} otherwise than `predict` does. ".format(
                    *image.size
                )
                + "Upgrade onnxruntime, and export the model again."
            )
        found.append(detections)
    return found


class InOnnx(nn.Module):
    """The detector, with the network's graph doing its forward pass."""

    def __init__(self, detector: Detector, model: "ModelProto", added_background: bool) -> None:
        super().__init__()
        self.classes, self.select = detector.classes, detector.select
        self.session, self.first_column = Session(model), int(added_background)

    def forward(self, images: Tensor) -> DetectorOutput:
        outputs = self.session(images)
        logits, boxes = (outputs[name] for name in OUTPUTS)
        # After an overflow there are NaNs, which count as no detection.
        return DetectorOutput(logits[..., self.first_column :].nan_to_num(FILLER_LOGIT), boxes.nan_to_num())
