"""Makes the ONNX graph, and returns it only if it answers as the detector does."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dino_extend.deploy.graph import fix_batch, trace
from dino_extend.deploy.half import to_half
from dino_extend.deploy.half_check import LEAST_AGREEMENT, MOST_AP_LOSS, HalfCheck, check_half
from dino_extend.deploy.metadata import ExportMetadata
from dino_extend.deploy.parity import TOLERANCE, Parity, check_parity
from dino_extend.deploy.plugin import runnable
from dino_extend.deploy.samples import Samples
from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice, warn
from dino_extend.model import Detector
from dino_extend.spec import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

CHECK_BATCH = 2  # the graph is traced at 1
MOST_BATCHES = 4
HALF_TOLERANCE = 0.05  # where there are no detections to judge by


@dataclass(frozen=True)
class Checks:
    pictures: int  # real ones in the parity check
    parity: Parity  # in float32, before any change to FP16
    half: HalfCheck | Parity | None  # None in FP32; a Parity where there are no detections to judge by

    def __str__(self) -> str:
        pictures = f"{self.pictures or 'generated'} picture{'' if self.pictures == 1 else 's'}"
        text = f"Checked against PyTorch on {pictures}: {self.parity}."
        return text if self.half is None else f"{text}\nIn FP16, {self.half}."


def checked_graph(
    detector: Detector, metadata: ExportMetadata, size: tuple[int, int], samples: Samples, spec: Spec
) -> tuple["ModelProto", Checks]:
    """The graph that `spec.export` asks for, whose input has this (width, height)."""
    settings = spec.export
    if not samples.paths:
        notice("There are no pictures, so the export is checked on generated ones. Give real ones with --images.")
    count = min(max(len(samples.paths), 1), MOST_BATCHES * CHECK_BATCH)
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
        half = half or _judged_by_numbers(check_parity(detector, model, batches, HALF_TOLERANCE))
    if settings.batch_size > 0:
        fix_batch(model, settings.batch_size)
    return model if settings.plugin else runnable(model), Checks(min(len(samples.paths), count), parity, half)


def _judged_by_detections(
    detector: Detector, model: "ModelProto", metadata: ExportMetadata, samples: Samples, spec: Spec
) -> HalfCheck | None:
    """None if nothing is found to judge by."""
    if not samples.paths:
        return None
    check = check_half(detector, model, metadata, samples, spec.model.num_select)
    if not check.ok:
        limits = f"{LEAST_AGREEMENT:.0%} must agree, and mAP may fall by {100 * MOST_AP_LOSS:g} point"
        raise _half_mismatch(f"{check} ({limits})")
    return check if check.confident else None


def _judged_by_numbers(parity: Parity) -> Parity:
    if not parity.ok(HALF_TOLERANCE):
        raise _half_mismatch(f"{parity}, and the limit is {HALF_TOLERANCE:g}")
    warn(
        "There were no confident detections to judge FP16 by, so only its numbers were compared. "
        "Export with a spec that has labelled pictures, or run `dino-extend verify`."
    )
    return parity


def _mismatch(parity: Parity) -> DinoExtendError:
    return DinoExtendError(
        f"The ONNX graph does not answer as PyTorch does: {parity}, and the limit is {TOLERANCE:g}. "
        "No model was written. With a backbone of your own, look for code that depends on the batch size or on a "
        "tensor's values, which tracing freezes. Otherwise try other versions of torch and onnxruntime."
    )


def _half_mismatch(problem: str) -> DinoExtendError:
    return DinoExtendError(f"FP16 changes this model's answers: {problem}. No model was written. Export it in FP32.")
