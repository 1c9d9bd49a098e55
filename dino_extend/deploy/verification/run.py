"""From two opened models and a spec to a written report. `verify` and `gen_trt_engine` share this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import list_images, probe_image
from dino_extend.deploy.metadata import QuerySet, describe
from dino_extend.deploy.nvinfer_reading import NvinferConfig
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.verification.bench import Bench, Setup
from dino_extend.deploy.verification.causes import Cause
from dino_extend.deploy.verification.diagnosis import Diagnosis, diagnose
from dino_extend.deploy.verification.pipeline import Pipeline
from dino_extend.deploy.verification.report import as_text, verdict, write_report
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation import task
from dino_extend.messages import notice
from dino_extend.model import Detector
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import Spec

DEFAULT_TOLERANCE = 1.0  # points of AP

_OTHER_WEIGHTS = Cause(
    "graph", "other weights", "The file records that it came from another checkpoint.", "Check both paths."
)


@dataclass(frozen=True)
class VerifyResult:
    diagnosis: Diagnosis
    reference: str  # what the model was compared with, as the tables call it
    report_file: Path

    @property
    def ok(self) -> bool:
        return self.diagnosis.ok

    @property
    def causes(self) -> list[Cause]:
        return self.diagnosis.causes

    def __str__(self) -> str:
        return f"{as_text(self.diagnosis, self.reference)}\n\nReport: {self.report_file}\n{verdict(self.diagnosis)}"


def report_files(folder: Path) -> list[Path]:
    return [folder / "report.html", folder / "report.json"]


def has_pictures(spec: Spec) -> bool:
    dataset = spec.dataset
    return bool(dataset.test_data_sources or dataset.val_data_sources or dataset.infer_data_sources.image_dir)


def run_verification(
    source: task.Opened,
    model: DeployedModel,
    spec: Spec,
    folder: Path,
    *,
    config: NvinferConfig | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> VerifyResult:
    files = (Path(source.path or ""), model.path)
    source, images = _pictures(spec, source)
    reference = task.ready_model(source, spec, "evaluate")
    deployed = _deployed_preprocessing(spec, source, model)
    trained = _trained_preprocessing(spec, source) if isinstance(source, Checkpoint) else deployed
    setup = Setup(reference, Pipeline(trained), tuple(range(len(reference.classes))))
    bench = Bench(images, reference.classes, setup, _query_sets(reference), spec.model.num_select)
    diagnosis = diagnose(bench, model, Pipeline(deployed), config, tolerance)
    if isinstance(source, Checkpoint) and model.exported and model.exported.fingerprint != source.fingerprint:
        diagnosis.causes.insert(0, _OTHER_WEIGHTS)
    name, page = "Checkpoint" if isinstance(source, Checkpoint) else "ONNX", report_files(folder)[0]
    write_report(diagnosis, bench, page, name, files)
    return VerifyResult(diagnosis, name, page)


def _pictures(spec: Spec, source: task.Opened) -> tuple[task.Opened, ImageSet]:
    """The labelled ones, else those of `inference`. Labels can give `source` its names."""
    if spec.dataset.test_data_sources or spec.dataset.val_data_sources:
        source, data = task.named_with_data(spec, source)
        images = data.images
    else:
        images = _unlabelled(list_images(spec.dataset.infer_data_sources.image_dir), len(source.metadata.classes))
    if not len(images):
        raise DinoExtendError(
            f"{spec.path or 'The spec'} has no pictures to verify on. Set dataset.test_data_sources or "
            "dataset.val_data_sources or, for pictures without labels, dataset.infer_data_sources.image_dir."
        )
    return source, images


def _unlabelled(paths: Sequence[Path], classes: int) -> ImageSet:
    return ImageSet(
        encoded_paths=np.array([bytes(path) for path in paths]),
        sizes=np.array([probe_image(path)[0] for path in paths]),
        coverage=np.zeros((len(paths), classes), dtype=np.uint8),
        starts=np.zeros(len(paths) + 1, dtype=np.int64),
        boxes=np.zeros((0, 4), dtype=np.float32),
        rows=np.zeros(0, dtype=np.int64),
        crowd=np.zeros(0, dtype=bool),
    )


def _trained_preprocessing(spec: Spec, checkpoint: Checkpoint) -> Preprocessing:
    """As in `evaluate`, except that a spec's normalisation, which may be the fault, never replaces training's."""
    stored = checkpoint.metadata.preprocessing
    if spec.evaluate.input_width:
        notice("evaluate.input_width and input_height stretch the checkpoint's input too, so that cost is not counted.")
    chosen = spec.preprocessing(stored, "evaluate")
    return replace(chosen, mean=stored.mean, std=stored.std) if stored else chosen


def _deployed_preprocessing(spec: Spec, source: task.Opened, model: DeployedModel) -> Preprocessing:
    chosen = spec.preprocessing(model.metadata.preprocessing or source.metadata.preprocessing, "evaluate")
    return replace(chosen, stretch_to=model.input_size or chosen.stretch_to)


def _query_sets(reference: Detector | DeployedModel) -> tuple[QuerySet, ...]:
    if isinstance(reference, DeployedModel):
        return reference.query_sets
    exported = describe(reference, Preprocessing(), "", fp16=False)
    shift = int(exported.added_background)
    return tuple(QuerySet(each.size, tuple(column - shift for column in each.columns)) for each in exported.query_sets)
