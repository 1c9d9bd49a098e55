"""From two opened models and a spec to a written report. `verify` and `gen_trt_engine` share this."""

from dataclasses import dataclass, replace
from pathlib import Path

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import list_images
from dino_extend.deploy.metadata import query_sets_of
from dino_extend.deploy.nvinfer_reading import NvinferConfig
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.samples import without_labels
from dino_extend.deploy.verification.bench import Bench, Setup
from dino_extend.deploy.verification.causes import Cause
from dino_extend.deploy.verification.diagnosis import Diagnosis, diagnose
from dino_extend.deploy.verification.gap import DEFAULT_TOLERANCE
from dino_extend.deploy.verification.pipeline import Pipeline
from dino_extend.deploy.verification.report import paragraphs, verdict, write_report
from dino_extend.display import Displayed
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation import task
from dino_extend.messages import notice
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import Spec

_OTHER_WEIGHTS = Cause(
    "graph", "other weights", "The file records that it came from another checkpoint.", "Check both paths."
)


@dataclass(frozen=True)
class VerifyResult(Displayed):
    diagnosis: Diagnosis
    reference: str  # what the model was compared with, as the tables call it
    report_file: Path

    @property
    def ok(self) -> bool:
        return self.diagnosis.ok

    @property
    def causes(self) -> list[Cause]:
        return self.diagnosis.causes

    def _paragraphs(self) -> list[object]:
        return [*paragraphs(self.diagnosis, self.reference), f"Report: {self.report_file}\n{verdict(self.diagnosis)}"]


def report_files(folder: Path) -> list[Path]:
    return [folder / "report.html", folder / "report.json"]


def has_pictures(spec: Spec) -> bool:
    dataset = spec.dataset
    return bool(dataset.test_data_sources or dataset.val_data_sources or dataset.infer_data_sources.image_dir)


def run_verification(
    source: task.Opened,
    model: DeployedModel,
    images: ImageSet,
    spec: Spec,
    folder: Path,
    *,
    config: NvinferConfig | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> VerifyResult:
    files = (Path(source.path or ""), model.path)
    reference = task.ready_model(source, spec, "evaluate")
    deployed = _deployed_preprocessing(spec, source, model)
    trained = _trained_preprocessing(spec, source) if isinstance(source, Checkpoint) else deployed
    setup = Setup(reference, Pipeline(trained), tuple(range(len(reference.classes))))
    query_sets = reference.query_sets if isinstance(reference, DeployedModel) else query_sets_of(reference)
    bench = Bench(images, reference.classes, setup, query_sets, spec.model.num_select)
    diagnosis = diagnose(bench, model, Pipeline(deployed), config, tolerance)
    if isinstance(source, Checkpoint) and model.exported and model.exported.fingerprint != source.fingerprint:
        diagnosis.causes.insert(0, _OTHER_WEIGHTS)
    name, page = "Checkpoint" if isinstance(source, Checkpoint) else "ONNX", report_files(folder)[0]
    write_report(diagnosis, bench, page, name, files)
    return VerifyResult(diagnosis, name, page)


def find_pictures(spec: Spec, source: task.Opened) -> tuple[task.Opened, ImageSet]:
    """The labelled ones, else those of `inference`. Labels can give `source` its names."""
    if spec.dataset.test_data_sources or spec.dataset.val_data_sources:
        source, data = task.named_with_data(spec, source)
        images = data.images
    else:
        images = without_labels(list_images(spec.dataset.infer_data_sources.image_dir), len(source.metadata.classes))
    if not len(images):
        raise DinoExtendError(
            f"{spec.path or 'The spec'} has no pictures to verify on. Set dataset.test_data_sources or "
            "dataset.val_data_sources or, for pictures without labels, dataset.infer_data_sources.image_dir."
        )
    return source, images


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
