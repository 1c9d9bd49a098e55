"""Builds the ONNX graph, and returns it only if its outputs match the detector's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from dino_extend.core.classes import short_list
from dino_extend.core.detections import Detections
from dino_extend.core.display import warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy import detection_check
from dino_extend.deploy.detection_check import RESIZING, ROUNDING, SLIGHT, DetectionCheck, InOnnx, Limits
from dino_extend.deploy.end_to_end import add_ends
from dino_extend.deploy.graph import fix_batch, trace
from dino_extend.deploy.metadata import ExportMetadata, Size, size_text
from dino_extend.deploy.parity import TOLERANCE, Parity, check_parity
from dino_extend.deploy.precision import to_half
from dino_extend.deploy.quantisation import to_int8
from dino_extend.deploy.samples import Samples, generated
from dino_extend.evaluation.predict import predict
from dino_extend.models import Detector
from dino_extend.models.protocol import Predictor
from dino_extend.ops.onnx_plugin import runnable
from dino_extend.spec import Spec

if TYPE_CHECKING:
    from onnx import ModelProto

CHECK_BATCH = 2  # the graph is traced at 1
PARITY_IMAGES, PREDICT_IMAGES = 8, 24
OTHER_SHAPES = ((331, 467), (613, 257), (401, 401))  # on which a graph of any size is checked too
HALF_TOLERANCE = 0.05  # where there are no detections to judge by


@dataclass(frozen=True)
class Checks:
    images: int  # real ones in the parity check
    parity: Parity  # in float32, before any change to FP16
    half: DetectionCheck | Parity | None  # None in FP32; a Parity where there are no detections to judge by
    against_predict: DetectionCheck | None = None  # from image to boxes; None without real images
    int8: DetectionCheck | None = None  # of the classes that the quantised encoders detect

    def __str__(self) -> str:
        images = counted(self.images, "image") if self.images else "generated images"
        others = {
            "In FP16": self.half,
            "In INT8": self.int8,
            "From image to boxes, against `predict`": self.against_predict,
        }
        lines = [f"{title}, {check}." for title, check in others.items() if check]
        return "\n".join([f"Checked against PyTorch on {images}: {self.parity}.", *lines])


@dataclass(frozen=True)
class Export:
    """What goes into one graph."""

    detector: Detector
    metadata: ExportMetadata
    trained: Preprocessing  # that of `predict`
    size: Size  # of the input or, for a graph of any size, of the example that is traced
    samples: Samples
    spec: Spec
    quantised: Sequence[int] = ()  # the class ids that INT8 changes

    def detect(self, model: Predictor, samples: Samples, preprocessing: Preprocessing, title: str) -> list[Detections]:
        return predict(model, samples.paths, preprocessing, count=self.spec.model.num_select, progress=title)

    def in_onnx(self, model: "ModelProto") -> InOnnx:
        return InOnnx(self.detector, model, self.metadata.added_background)


def checked_graph(export: Export) -> tuple["ModelProto", Checks]:
    """The graph that `spec.export` asks for. What a fixed input size costs is left for the caller to judge."""
    settings, batches = export.spec.export, _batches(export)
    model = trace(export.detector, export.metadata, export.size, settings.opset_version)
    parity = _parity(export, model, batches)
    half: DetectionCheck | Parity | None = None
    if settings.fp16:
        to_half(model)
        half = _half_by_detections(export, model)
        half = half or _half_by_outputs(check_parity(export.detector, model, batches, HALF_TOLERANCE))
    if settings.batch_size > 0:
        fix_batch(model, settings.batch_size)
    model = model if settings.plugin else runnable(model)
    model = to_int8(model) if settings.int8 else model
    int8 = _int8_by_detections(export, model) if settings.int8 else None
    if settings.end_to_end:
        add_ends(model, export.metadata, export.spec)
    images = min(len(export.samples.paths), PARITY_IMAGES)
    return model, Checks(images, parity, half, _against_predict(export, model, parity), int8)


def _batches(export: Export) -> Sequence[Tensor]:
    own, count = export.metadata.preprocessing, min(len(export.samples.paths), PARITY_IMAGES)
    if own.stretch_to is None:
        images = [*export.samples.images(own, count), *(generated(*each) for each in enumerate(OTHER_SHAPES))]
        return [own(image)[None] for image in images]
    tensors = export.samples.tensors(own, max(count + -count % CHECK_BATCH, CHECK_BATCH))
    return tensors.split(1 if export.spec.export.batch_size == 1 else CHECK_BATCH)


def _parity(export: Export, model: "ModelProto", batches: Sequence[Tensor]) -> Parity:
    is_fixed = export.metadata.preprocessing.stretch_to is not None
    try:
        if (parity := check_parity(export.detector, model, batches)).ok():
            return parity
        problem = f"The outputs of the ONNX graph and PyTorch differ: {parity}, and the limit is {TOLERANCE:g}."
    except DinoExtendError as error:
        if is_fixed:
            raise
        problem = f"The ONNX graph, traced at {size_text(export.size)}, fails at another size. {str(error)[:300]}"
    frozen = "the batch size" if is_fixed else "the image's size"
    otherwise = "try other versions of torch and onnxruntime"
    if not is_fixed:
        otherwise = "stretch every image to one size, with export.input_width={} export.input_height={}"
    raise DinoExtendError(
        f"{problem} No model was written. With a backbone of your own, look for code that depends on {frozen} or on a "
        f"tensor's values, which tracing freezes. Otherwise {otherwise.format(*export.size)}."
    )


def _against_predict(export: Export, model: "ModelProto", parity: Parity) -> DetectionCheck | None:
    own, samples = export.metadata.preprocessing, export.samples.at_most(PREDICT_IMAGES)
    if export.metadata.end_to_end:
        images = samples.images(own, len(samples.paths) or 1)  # a generated one still shows the resizing
        found = detection_check.run_whole(model, images, own)
    if not samples.paths:
        return None
    if not export.metadata.end_to_end:
        found = export.detect(export.in_onnx(model), samples, own, "Running ONNX Runtime")
    expected = export.detect(export.detector, samples, export.trained, "Running PyTorch")
    is_resized = any(own.input_size(*size) != export.trained.input_size(*size) for size in samples.sizes())
    check = _compared(export, samples, expected, found, RESIZING if is_resized else SLIGHT)
    if not is_resized and not check.ok:
        if parity.same_ranking_used and not export.metadata.end_to_end:
            return None  # the inputs are the same, so only the ranking of ties differs, and `parity` has the rest
        raise DinoExtendError(
            f"From image to boxes, the export differs from `predict`: {check} ({check.limits}). No model was written. "
            "Export it in FP32, or try other versions of torch and onnxruntime."
        )
    return check


def _compared(
    export: Export, samples: Samples, expected: Sequence[Detections], found: Sequence[Detections], limits: Limits
) -> DetectionCheck:
    classes = export.detector.classes
    return detection_check.compare(samples.image_set(len(classes)), classes, expected, found, limits)


def _half_by_detections(export: Export, model: "ModelProto") -> DetectionCheck | None:
    """None if there are no confident detections. Both see the same tensors, so any difference is the precision's."""
    if not export.samples.paths:
        return None
    samples, own = export.samples, export.metadata.preprocessing
    full = export.detect(export.detector, samples, own, "Running PyTorch")
    check = _compared(
        export, samples, full, export.detect(export.in_onnx(model), samples, own, "Running FP16"), ROUNDING
    )
    if not check.ok:
        raise _half_mismatch(f"{check} ({check.limits})")
    return check if check.confident else None


def _int8_by_detections(export: Export, model: "ModelProto") -> DetectionCheck:
    """Only the add-on's classes count, since the base's unchanged detections would hide a loss."""
    samples, own, classes = export.samples, export.metadata.preprocessing, export.detector.classes
    full, quantised = (
        [found.of_classes(export.quantised) for found in export.detect(each, samples, own, title)]
        for each, title in ((export.detector, "Running PyTorch"), (export.in_onnx(model), "Running INT8"))
    )
    images = samples.image_set(len(classes)).with_classes(export.quantised)
    check = detection_check.compare(images, classes, full, quantised, SLIGHT)
    if not check.confident:
        names = short_list([classes[class_id] for class_id in export.quantised])
        raise DinoExtendError(
            f"INT8 cannot be checked, as the model detects no {names} in the {counted(check.images, 'image')}. "
            "No model was written. Give images that show them with --images, or leave out --int8."
        )
    if not check.ok:
        raise DinoExtendError(
            f"INT8 changes the add-on's detections: {check} ({check.limits}). No model was written. Leave out --int8."
        )
    return check


def _half_by_outputs(parity: Parity) -> Parity:
    if not parity.ok(HALF_TOLERANCE):
        raise _half_mismatch(f"{parity}, and the limit is {HALF_TOLERANCE:g}")
    warn(
        "There were no confident detections to judge FP16 by, so only its raw outputs were compared. "
        "Export with a spec that has labelled images, or run `dino-extend verify`."
    )
    return parity


def _half_mismatch(problem: str) -> DinoExtendError:
    return DinoExtendError(f"FP16 changes this model's outputs: {problem}. No model was written. Export it in FP32.")
