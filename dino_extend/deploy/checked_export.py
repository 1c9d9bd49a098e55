"""Builds the ONNX graph, and returns it only if its outputs match the detector's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dino_extend.core.classes import short_list
from dino_extend.core.detections import FILLER_LOGIT, DetectorOutput
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.deploy.graph import fix_batch, trace
from dino_extend.deploy.metadata import OUTPUTS, ExportMetadata
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.parity import TOLERANCE, Parity, check_parity
from dino_extend.ops.onnx_plugin import runnable
from dino_extend.deploy.precision import to_half
from dino_extend.deploy.samples import Samples, without_labels
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE, measure_gap
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.predict import predict
from dino_extend.models import Detector
from dino_extend.spec import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

CHECK_BATCH = 2  # the graph is traced at 1
MAX_BATCHES = 4
HALF_TOLERANCE = 0.05  # where there are no detections to judge by

MIN_AGREEMENT = 0.95
MAX_AP_LOSS = 0.01


@dataclass(frozen=True)
class HalfCheck:
    images: int
    confident: int  # detections of either model
    agreeing: int  # those of them that the other makes too
    torch_mAP: float | None  # None without labels
    onnx_mAP: float | None
    harmed: tuple[str, ...]  # classes with a large loss, which the totals can hide

    @property
    def ok(self) -> bool:
        loss = (self.torch_mAP or 0) - (self.onnx_mAP or 0)
        return self.agreeing >= MIN_AGREEMENT * self.confident and loss <= MAX_AP_LOSS and not self.harmed

    def __str__(self) -> str:
        parts = [f"{self.agreeing} of {self.confident} confident detections agree on {self.images} images"]
        if self.torch_mAP is not None:
            parts.append(f"mAP is {points(self.onnx_mAP)}, and {points(self.torch_mAP)} in PyTorch")
        if self.harmed:
            parts.append(f"the loss is large in {short_list(self.harmed)}")
        return "; ".join(parts)


@dataclass(frozen=True)
class Checks:
    images: int  # real ones in the parity check
    parity: Parity  # in float32, before any change to FP16
    half: HalfCheck | Parity | None  # None in FP32; a Parity where there are no detections to judge by

    def __str__(self) -> str:
        images = f"{self.images or 'generated'} image{'' if self.images == 1 else 's'}"
        text = f"Checked against PyTorch on {images}: {self.parity}."
        return text if self.half is None else f"{text}\nIn FP16, {self.half}."


def checked_graph(
    detector: Detector, metadata: ExportMetadata, size: tuple[int, int], samples: Samples, spec: Spec
) -> tuple["ModelProto", Checks]:
    """The graph that `spec.export` asks for, whose input has this (width, height)."""
    settings = spec.export
    if not samples.paths:
        notice("There are no images, so the export is checked on generated ones. Give real ones with --images.")
    count = min(max(len(samples.paths), 1), MAX_BATCHES * CHECK_BATCH)
    images = samples.tensors(metadata.preprocessing, count + -count % CHECK_BATCH)
    batches = images.split(1 if settings.batch_size == 1 else CHECK_BATCH)
    model = trace(detector, metadata, size, settings.opset_version)
    parity = check_parity(detector, model, batches)
    if not parity.ok():
        raise _mismatch(parity)
    half: HalfCheck | Parity | None = None
    if settings.fp16:
        to_half(model)
        half = _judged_by_detections(detector, model, metadata, samples, spec)
        half = half or _judged_by_outputs(check_parity(detector, model, batches, HALF_TOLERANCE))
    if settings.batch_size > 0:
        fix_batch(model, settings.batch_size)
    return model if settings.plugin else runnable(model), Checks(min(len(samples.paths), count), parity, half)


def _judged_by_detections(
    detector: Detector, model: "ModelProto", metadata: ExportMetadata, samples: Samples, spec: Spec
) -> HalfCheck | None:
    """None if there are no confident detections to compare."""
    if not samples.paths:
        return None
    check = check_half(detector, model, metadata, samples, spec.model.num_select)
    if not check.ok:
        limits = f"{MIN_AGREEMENT:.0%} must agree, and mAP may fall by {100 * MAX_AP_LOSS:g} point"
        raise _half_mismatch(f"{check} ({limits})")
    return check if check.confident else None


def _judged_by_outputs(parity: Parity) -> Parity:
    if not parity.ok(HALF_TOLERANCE):
        raise _half_mismatch(f"{parity}, and the limit is {HALF_TOLERANCE:g}")
    warn(
        "There were no confident detections to judge FP16 by, so only its raw outputs were compared. "
        "Export with a spec that has labelled images, or run `dino-extend verify`."
    )
    return parity


def _mismatch(parity: Parity) -> DinoExtendError:
    return DinoExtendError(
        f"The outputs of the ONNX graph and PyTorch differ: {parity}, and the limit is {TOLERANCE:g}. "
        "No model was written. With a backbone of your own, look for code that depends on the batch size or on a "
        "tensor's values, which tracing freezes. Otherwise try other versions of torch and onnxruntime."
    )


def _half_mismatch(problem: str) -> DinoExtendError:
    return DinoExtendError(f"FP16 changes this model's outputs: {problem}. No model was written. Export it in FP32.")


def check_half(
    detector: Detector, model: "ModelProto", metadata: ExportMetadata, samples: Samples, count: int
) -> HalfCheck:
    """Both see the same tensors, so any difference is the precision's. `count` detections per image are kept."""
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
        # After an overflow there are NaNs, which count as no detection.
        return DetectorOutput(logits[..., self.first_column :].nan_to_num(FILLER_LOGIT), boxes.nan_to_num())
