"""An ONNX file or a TensorRT engine that can stand in for a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.core.classes import display_names
from dino_extend.core.detections import DetectorOutput, QuerySet, select_top
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.onnx_files import read_onnx
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.end_to_end import is_end_to_end, network_of
from dino_extend.deploy.engine import EngineRuntime
from dino_extend.deploy.metadata import OUTPUTS, ExportMetadata, Runtime, read_metadata
from dino_extend.deploy.onnx_runtime import OnnxRuntime

DEPLOYED_SUFFIXES = (".onnx", ".engine", ".plan", ".trt")
TRIAL_SIDE = 512  # of the blank image that shows the outputs' shapes, where the input's size is free


@dataclass(frozen=True, eq=False)
class DeployedModel:
    path: Path
    runtime: Runtime
    metadata: Metadata  # as a checkpoint would have it, with a name or None for each column
    query_sets: tuple[QuerySet, ...]
    exported: ExportMetadata | None  # None for a file that we did not write

    @property
    def classes(self) -> list[str]:
        return display_names(self.metadata.classes)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """(width, height), or None if it takes any."""
        height, width = self.runtime.input_shape[2:]
        return (width, height) if width and height else None

    @property
    def built_in_preprocessing(self) -> Preprocessing | None:
        """That of an end-to-end file, which no setting can change."""
        return self.exported.preprocessing if self.exported and self.exported.end_to_end else None

    @property
    def batch_size(self) -> int:
        """The batch that wastes no work. It takes any other too."""
        return self.runtime.input_shape[0] or 1

    def named(self, names: Sequence[str | None]) -> "DeployedModel":
        stored, renames = self.metadata.thresholds, zip(self.classes, display_names(names), strict=False)
        thresholds = {new: stored[old] for old, new in renames if old in stored}
        return replace(self, metadata=replace(self.metadata, classes=tuple(names), thresholds=thresholds))

    def __call__(self, images: Tensor) -> DetectorOutput:
        """`images` (B, 3, H, W) are normalised. They and the outputs are on the CPU."""
        outputs = self.runtime(images)
        return DetectorOutput(*(outputs[name].float() for name in OUTPUTS))

    def select(self, output: DetectorOutput, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `Detector.select`."""
        if any(part.isnan().any() for part in output):
            raise DinoExtendError(f"{self.path} gives NaN. To find out why, run `dino-extend verify` on it.")
        return select_top(output, self.query_sets, count)


def is_deployed(path: Path) -> bool:
    return path.suffix.lower() in DEPLOYED_SUFFIXES


def open_model(path: str | Path, gpu_ids: Sequence[int] = ()) -> DeployedModel:
    """A file whose name does not end in `.onnx` is taken for an engine."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix in CHECKPOINT_SUFFIXES:
        raise DinoExtendError(f"{path} is a checkpoint, where an ONNX file or an engine belongs. Export it first.")
    if suffix == ".etlt":
        raise DinoExtendError(f"{path} is encrypted. Export it from TAO again, to a name that ends in .onnx.")
    if suffix != ".onnx":
        return model_on(EngineRuntime(path, gpu_ids), path)
    model = read_onnx(path)
    return model_on(OnnxRuntime(network_of(model, path) if is_end_to_end(model, path) else model, path), path)


def model_on(runtime: Runtime, path: Path) -> DeployedModel:
    queries, columns = _output_sizes(runtime, path)
    exported = read_metadata(runtime.properties, path)
    if exported is None:
        return DeployedModel(path, runtime, Metadata((None,) * columns), one_set(queries, columns), None)
    if (sum(each.size for each in exported.query_sets), len(exported.classes)) != (queries, columns):
        raise DinoExtendError(
            f"{path} gives {queries} queries of {columns} classes, which is not what its metadata says. "
            "It was changed after its export: export it again."
        )
    names = [
        None if name == f"class_{column - exported.added_background}" else name
        for column, name in enumerate(exported.classes)
    ]
    metadata = Metadata(tuple(names), preprocessing=exported.preprocessing, thresholds=exported.thresholds)
    return DeployedModel(path, runtime, metadata, exported.query_sets, exported)


def one_set(queries: int, columns: int) -> tuple[QuerySet, ...]:
    return (QuerySet(queries, tuple(range(columns))),)


def _output_sizes(runtime: Runtime, path: Path) -> tuple[int, int]:
    """Queries and columns. TAO's files often leave them undeclared, and then a run shows them."""
    logits, boxes = (runtime.output_shapes[name][1:] for name in OUTPUTS)
    if not logits or not boxes or None in logits + boxes:
        outputs = runtime(torch.zeros(1, 3, *(side or TRIAL_SIDE for side in runtime.input_shape[2:])))
        logits, boxes = (tuple(outputs[name].shape[1:]) for name in OUTPUTS)
    if len(logits) != 2 or not logits[0] or not logits[1] or boxes != (logits[0], 4):
        raise DinoExtendError(
            f"{path} gives logits of shape {list(logits)} and boxes of shape {list(boxes)} for an image, but a DINO "
            "gives [queries, classes] and [queries, 4]. Use a file from `dino-extend export`, or TAO's."
        )
    return logits[0], logits[1]
