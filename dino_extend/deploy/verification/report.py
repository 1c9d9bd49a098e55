"""Running a verification, and reporting it as text, as JSON and as a self-contained HTML page."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from textwrap import TextWrapper, fill
from typing import Any

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.display import Displayed, Table, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import printable, write_json, write_text
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import is_video, list_images
from dino_extend.deploy import tasks
from dino_extend.deploy.graph_nms import needs_nms, with_nms_in_outputs
from dino_extend.deploy.metadata import query_sets_of
from dino_extend.deploy.nvinfer import NvinferConfig
from dino_extend.deploy.runtime import DeployedModel
from dino_extend.deploy.samples import without_labels
from dino_extend.deploy.verification.bench import Bench, Pipeline, Setup
from dino_extend.deploy.verification.diagnosis import Diagnosis, Outcome, diagnose
from dino_extend.deploy.verification.ends import ends_fault
from dino_extend.deploy.verification.gap import (
    DEFAULT_TOLERANCE,
    FEW_BOXES,
    ROUGH_ALLOWANCE,
    SAME_IOU,
    SAME_SCORE,
    SHARE_PER_POINT,
    Cause,
    ClassGap,
)
from dino_extend.evaluation.class_change import signed
from dino_extend.evaluation.comparison import SHOWN_CLASSES
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.report import draw_pair, templates
from dino_extend.models import Detector
from dino_extend.spec import Spec

FORMAT_VERSION = 1
PAIRS = 4
WIDTH = 100

Sizes = tuple[Preprocessing, Preprocessing]  # the reference's and the deployed model's

_OTHER_WEIGHTS = Cause(
    "graph", "other weights", "The file records that it came from another checkpoint.", "Check both paths."
)


def verdict(diagnosis: Diagnosis) -> str:
    limits = _limits(diagnosis.outcomes[0], diagnosis.tolerance)
    titles = ", ".join(dict.fromkeys(cause.title for cause in diagnosis.causes))
    if diagnosis.ok and any(outcome.only_ties for outcome in diagnosis.outcomes):
        text = "Passed: the models differ only where tied proposals swap ranks, and either ranking is right."
    elif diagnosis.ok:
        text = f"Passed: {'at the same input size, ' if diagnosis.sizes else ''}within {limits}."
    elif all(outcome.ok for outcome in diagnosis.outcomes):
        text = f"Failed: {titles}."
    else:
        text = f"Failed: {titles}. The limit is {limits}."
    return "\n".join([text, *(_size_cost(outcome, diagnosis.tolerance) for outcome in diagnosis.sizes)])


def _limits(outcome: Outcome, tolerance: float) -> str:
    has_rare_class = any(0 < entry.boxes < FEW_BOXES for entry in outcome.gap.per_class)
    allowance = f" (more AP for one with under {FEW_BOXES} boxes)" if has_rare_class else ""
    return f"{tolerance:g} AP and {min(1, SHARE_PER_POINT * tolerance):.0%} of the detections in each class{allowance}"


def _size_cost(outcome: Outcome, tolerance: float) -> str:
    total = outcome.gap.total
    cost = f"still finds {total.agreeing} of its {total.compared} confident detections"
    if total.change is not None:
        cost = f"goes from {points(total.expected_ap)} to {points(total.found_ap)} mAP, and {cost}"
    limit = "" if outcome.ok else f" An input size may cost {_limits(outcome, ROUGH_ALLOWANCE * tolerance)}."
    return f"{outcome.name}, the checkpoint itself {cost}.{limit}"


def paragraphs(diagnosis: Diagnosis, reference: str) -> list[object]:
    outcomes = (*diagnosis.sizes, *diagnosis.outcomes)
    parts: list[object] = [_class_table(outcome, reference, diagnosis.tolerance) for outcome in outcomes]
    parts.append(fill(f"On the same input, {diagnosis.same_input}.", WIDTH))
    if diagnosis.trials:
        lines = [(trial.cause.title, trial.images, *_metric_cells(trial.gap.total)) for trial in diagnosis.trials]
        parts.append(Table(["One factor at a time", "Images", "AP without", "AP with", "Change", "Agree"], lines))
    heading = "Within the tolerance" if diagnosis.ok else "Cause"
    return parts + [_wrapped(f"{heading}, {cause}") for cause in diagnosis.causes]


def _wrapped(text: str) -> str:
    """Line by line, so that commands can be copied."""
    wrapper = TextWrapper(WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.splitlines()))


def _sizes_line(reference: str, sizes: Sizes) -> str:
    return f"Input size: {sizes[1].size_text} ({reference}: {sizes[0].size_text})"


def write_report(
    diagnosis: Diagnosis, bench: Bench, page: Path, reference: str, files: tuple[Path, Path], sizes: Sizes
) -> None:
    """Writes `page`, and the JSON beside it. `files` are the reference's and the model's."""
    outcomes = (*diagnosis.sizes, *diagnosis.outcomes)
    worst = max(outcomes, key=lambda outcome: (not outcome.ok, outcome.gap.harm))
    differences = [difference for difference in worst.gap.differences[:PAIRS] if len(difference.class_ids)]
    source, model = map(printable, files)
    images = [printable(bench.images.path(difference.image)) for difference in differences]
    heading = {"format_version": FORMAT_VERSION, "reference": source, "model": model, "images": len(bench.images)}
    inputs = {"reference_input_size": sizes[0].size_json(), "model_input_size": sizes[1].size_json()}
    write_json(page.with_suffix(".json"), heading | inputs | _to_json(diagnosis) | {"worst_images": images})
    html = templates().get_template("verification.html")
    write_text(
        page,
        html.render(
            **heading,
            diagnosis=diagnosis,
            verdict=f"{verdict(diagnosis)}\n{_sizes_line(reference, sizes)}",
            reference_name=reference,
            ranked=[(outcome, _ranked(outcome, diagnosis.tolerance)) for outcome in outcomes],
            worst=worst,
            pairs=[draw_pair(bench.images, bench.classes, difference) for difference in differences],
            same_iou=SAME_IOU,
            same_score=SAME_SCORE,
        ),
    )


def _to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    factors = [
        {"kind": each.cause.kind, "factor": each.cause.factor, "images": each.images, "all": each.gap.total.to_json()}
        for each in diagnosis.trials
    ]
    return {
        "ok": diagnosis.ok,
        "tolerance_points": diagnosis.tolerance,
        "input_sizes": [_outcome_json(outcome) for outcome in diagnosis.sizes],
        "routes": [_outcome_json(outcome) for outcome in diagnosis.outcomes],
        "same_input": diagnosis.same_input,
        "causes": [asdict(cause) for cause in diagnosis.causes],
        "factors": factors,
    }


def _outcome_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "name": outcome.name,
        "against": outcome.against,
        "ok": outcome.ok,
        "only_ties": outcome.only_ties,
        "all": outcome.gap.total.to_json(),
        "per_class": [entry.to_json() for entry in outcome.gap.per_class],
    }


def _ranked(outcome: Outcome, tolerance: float) -> list[ClassGap]:
    """Those past the tolerance first, and those that the images do not show last."""
    return sorted(outcome.gap.per_class, key=lambda entry: (entry.within(tolerance), not entry.boxes + entry.compared))


def _class_table(outcome: Outcome, reference: str, tolerance: float) -> Table:
    ranked = _ranked(outcome, tolerance)
    shown = ranked[:SHOWN_CLASSES] + [entry for entry in ranked[SHOWN_CLASSES:] if entry.boxes or entry.compared]
    lines = [(entry.name, entry.boxes, *_metric_cells(entry)) for entry in (*shown, outcome.gap.total)]
    sides = (f"{name}, AP" for name in (outcome.against or reference, outcome.name))
    table = Table(["Class", "Boxes", *sides, "Change", "Still found" if outcome.gap.total.rough else "Agree"], lines)
    return table.shortened("report.json has every class.", totals=1)


def _metric_cells(entry: ClassGap) -> tuple[str, ...]:
    change = "" if entry.change is None else signed(entry.change)
    agreement = "" if entry.agreement is None else f"{entry.agreement:.1%} of {entry.compared}"
    return points(entry.expected_ap), points(entry.found_ap), change, agreement


@dataclass(frozen=True)
class VerifyResult(Displayed):
    diagnosis: Diagnosis
    reference: str  # what the model was compared with, as the tables call it
    report_file: Path
    input_sizes: Sizes | None = None

    @property
    def ok(self) -> bool:
        return self.diagnosis.ok

    @property
    def causes(self) -> list[Cause]:
        return self.diagnosis.causes

    def _paragraphs(self) -> list[object]:
        sizes = f"{_sizes_line(self.reference, self.input_sizes)}\n" if self.input_sizes else ""
        ending = f"{sizes}Report: {self.report_file}\n{verdict(self.diagnosis)}"
        return [*paragraphs(self.diagnosis, self.reference), ending]


def report_files(folder: Path) -> list[Path]:
    return [folder / "report.html", folder / "report.json"]


def has_images(spec: Spec) -> bool:
    dataset = spec.dataset
    return bool(dataset.test_data_sources or dataset.val_data_sources or dataset.infer_data_sources.image_dir)


def run_verification(
    source: tasks.Opened,
    model: DeployedModel,
    images: ImageSet,
    spec: Spec,
    folder: Path,
    *,
    config: NvinferConfig | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> VerifyResult:
    files = (Path(source.path or ""), model.path)
    reference = _reference(source, model, spec, config)
    deployed = _deployed_preprocessing(spec, source, model)
    trained = _trained_preprocessing(spec, source) if isinstance(source, Checkpoint) else deployed
    tasks.mention_size(source, spec, "evaluate", trained)
    setup = Setup(reference, Pipeline(trained), tuple(range(len(reference.classes))))
    query_sets = reference.query_sets if isinstance(reference, DeployedModel) else query_sets_of(reference)
    bench = Bench(images, reference.classes, setup, query_sets, spec.model.num_select)
    diagnosis = diagnose(bench, model, Pipeline(deployed), config, tolerance)
    diagnosis.add([ends_fault(model, images, spec.model.num_select)])
    if isinstance(source, Checkpoint) and model.exported and model.exported.fingerprint != source.fingerprint:
        diagnosis.causes.insert(0, _OTHER_WEIGHTS)
    name, page = "Checkpoint" if isinstance(source, Checkpoint) else "ONNX", report_files(folder)[0]
    write_report(diagnosis, bench, page, name, files, (trained, deployed))
    return VerifyResult(diagnosis, name, page, (trained, deployed))


def _reference(
    source: tasks.Opened, model: DeployedModel, spec: Spec, config: NvinferConfig | None
) -> Detector | DeployedModel:
    """With its NMS where the deployed model has it."""
    reference = tasks.ready_model(source, spec, "evaluate")
    if not isinstance(reference, Detector) or not needs_nms(reference.query_sets):
        return reference
    if model.exported and not needs_nms(model.query_sets):
        return with_nms_in_outputs(reference)
    if config:
        warn(
            f"{source.path} needs NMS, which the graph of {model.path} lacks, so DeepStream would show duplicates "
            "that the tables leave out. Use `dino-extend export`, which puts it in the graph."
        )
    return reference


def find_images(spec: Spec, source: tasks.Opened) -> tuple[tasks.Opened, ImageSet]:
    """The labelled ones, else those of `inference`. Labels can give `source` its names."""
    if spec.dataset.test_data_sources or spec.dataset.val_data_sources:
        source, data = tasks.named_with_data(spec, source)
        images = data.images
    else:
        paths = list_images(path for path in spec.dataset.infer_data_sources.image_dir if not is_video(path))
        images = without_labels(paths, len(source.metadata.classes))
    if not len(images):
        raise DinoExtendError(
            f"{spec.path or 'The spec'} has no images to verify on. Set dataset.test_data_sources or "
            "dataset.val_data_sources or, for images without labels, dataset.infer_data_sources.image_dir."
        )
    return source, images


def _trained_preprocessing(spec: Spec, checkpoint: Checkpoint) -> Preprocessing:
    """As in `evaluate`, except that a spec's normalisation, which may be the fault, never replaces training's."""
    stored = checkpoint.metadata.preprocessing
    if spec.evaluate.input_width:
        notice("evaluate.input_width and input_height stretch the checkpoint's input too, so that cost is not counted.")
    chosen = tasks.preprocessing(checkpoint, spec, "evaluate")
    return replace(chosen, mean=stored.mean, std=stored.std) if stored else chosen


def _deployed_preprocessing(spec: Spec, source: tasks.Opened, model: DeployedModel) -> Preprocessing:
    chosen = spec.preprocessing(model.metadata.preprocessing or source.metadata.preprocessing, "evaluate")
    return model.built_in_preprocessing or replace(chosen, stretch_to=model.input_size or chosen.stretch_to)
