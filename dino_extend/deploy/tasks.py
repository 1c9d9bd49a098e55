"""What `evaluate`, `inference`, `compare` and `verify` take from a spec."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dino_extend.checkpoint.add_on_file import AddOnsSource, extended
from dino_extend.checkpoint.detector import build_detector, contradictions
from dino_extend.checkpoint.onnx import opens_as_base
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, open_checkpoint
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.checkpoint.surgery import with_names
from dino_extend.core.classes import LABELS_FILE, display_names, names_for_classes, short_list
from dino_extend.core.devices import pick_device
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import refuse_to_overwrite
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import Coverage
from dino_extend.deploy.nvinfer import read_labels
from dino_extend.deploy.runtime import DeployedModel, is_deployed, open_model
from dino_extend.evaluation.predict import input_device
from dino_extend.evaluation.tiles import Tiling
from dino_extend.models import Detector
from dino_extend.models.protocol import Predictor
from dino_extend.prepare.evaluation import EvaluationData, LabelledImages, prepare_evaluation, prepare_for_columns
from dino_extend.prepare.input_size import GUESS_ADVICE, spec_sets_size
from dino_extend.spec import DataSource, Spec
from dino_extend.spec.tasks import PredictionSpec

Opened = Checkpoint | DeployedModel


def checkpoint_path(spec: Spec, task: str) -> Path:
    """The task's own checkpoint, else its engine, else the checkpoint that training left."""
    own, engine = getattr(spec, task).checkpoint, getattr(getattr(spec, task), "trt_engine", None)
    if own and engine:
        notice(
            f"{task}.checkpoint is used, and {task}.trt_engine is not. To run the engine, add {task}.checkpoint=null."
        )
    if path := own or engine:
        return path
    trained = trained_checkpoint(spec)
    if not trained.is_file():
        raise DinoExtendError(
            f"{task}.checkpoint is not set, and training has left no {trained}. Add {task}.checkpoint=PATH."
        )
    notice(f"{task}.checkpoint is not set, so {trained} is used.")
    return trained


def trained_checkpoint(spec: Spec) -> Path:
    """The final weights or, of a run that has not finished, the latest."""
    latest, final = (spec.task_dir("train") / f"dino_model_{name}.pth" for name in ("latest", "final"))
    return latest if latest.is_file() and not final.is_file() else final


def open_named(path: Path, spec: Spec, add_ons: AddOnsSource = (), classes: ClassesSource | None = None) -> Checkpoint:
    """`classes` replaces any other names."""
    return extended(_open_named(path, spec) if classes is None else open_checkpoint(path, classes), add_ons)


def _open_named(path: Path, spec: Spec) -> Checkpoint:
    """`model.classes` describes the starting model, so it does not rename a file that we wrote with all its names."""
    if spec.model.classes is not None:
        with suppress(DinoExtendError):  # such as a labels.txt that does not fit, which model.classes replaces
            checkpoint = open_checkpoint(path)
            if checkpoint.metadata.preprocessing and None not in checkpoint.metadata.classes:
                return checkpoint
    return open_checkpoint(path, spec.model.classes)


def open_any(
    path: Path, spec: Spec, task: str, classes: ClassesSource | None = None, add_ons: AddOnsSource | None = None
) -> Opened:
    """A checkpoint, an ONNX file or an engine. `add_ons` replaces the task's own."""
    section = getattr(spec, task)
    add_ons = section.add_ons if add_ons is None else add_ons
    if not (is_deployed(path) or path == section.trt_engine) or opens_as_base(path, bool(add_ons)):
        return open_named(path, spec, add_ons, classes)
    if add_ons:
        raise DinoExtendError(f"{path} is an engine, which takes no add-on. Give the ONNX file that it was built from.")
    return with_known_names(open_model(path, section.gpu_ids), spec, classes)


def with_known_names(model: DeployedModel, spec: Spec, classes: ClassesSource | None = None) -> DeployedModel:
    """Names come from `classes`, else the file, its own labels file, `model.classes`, or `labels.txt` beside it."""
    known = model.metadata.classes
    if classes is None and None in known:
        stem = model.path.stem.partition(".onnx")[0]  # DeepStream names its engine model.onnx_b1_gpu0_fp16.engine
        classes = _labels(model, f"{stem}.{LABELS_FILE}") or spec.model.classes or _labels(model, LABELS_FILE)
    return model if classes is None else model.named(names_for_classes(classes, known, 0, background_first=True))


def _labels(model: DeployedModel, file_name: str) -> list[str] | None:
    path, columns = model.path.with_name(file_name), len(model.classes)
    if not path.is_file():
        return None
    labels = read_labels(path)
    if len(labels) not in (columns, columns - 1):
        raise DinoExtendError(
            f"{path} has {len(labels)} names, but {model.path} has {columns} classes. Give one for each, from column 0."
        )
    if labels[-1] == f"class_{columns - 1}":  # from an export that knew no names
        return None
    return [f"unused_{column}" if name == "unknown" else name for column, name in enumerate(labels)]  # TAO's gaps


def renamed(opened: Opened, names: Sequence[str | None]) -> Opened:
    return with_names(opened, names) if isinstance(opened, Checkpoint) else opened.named(names)


def preprocessing(opened: Opened, spec: Spec, task: str, fallback: Preprocessing | None = None) -> Preprocessing:
    """`fallback` is for a file that stores none. A deployed model's fixed input size overrides the spec's."""
    if isinstance(opened, DeployedModel) and (built_in := opened.built_in_preprocessing):
        if getattr(spec, task).input_width:
            notice(f"{opened.path} resizes images itself, so {task}.input_width and input_height are not used.")
        return built_in
    stored = opened.metadata.preprocessing
    chosen = spec.preprocessing(stored or fallback, task)
    if stored and any(config.input_size.size_text == chosen.size_text for config in opened.metadata.add_ons):
        return chosen.sized_as(stored)  # the spec trained that add-on, and its size is not the base's
    if isinstance(opened, Checkpoint) and stored and opened.layout.has_fixed_size:
        return chosen.sized_as(stored)
    if isinstance(opened, Checkpoint) or (size := opened.input_size) is None:
        return chosen
    if getattr(spec, task).input_width and chosen.stretch_to != size:
        notice(f"{opened.path} takes only {size[0]} x {size[1]}, so {task}.input_width and input_height are not used.")
    return replace(chosen, stretch_to=size)


def own_size(opened: Opened) -> Preprocessing | None:
    """The preprocessing whose size the file stores or, as a fixed input, enforces."""
    if isinstance(opened, Checkpoint):
        return stored_size(opened)
    stored = opened.metadata.preprocessing
    return replace(stored or Preprocessing(), stretch_to=opened.input_size) if opened.input_size else stored


def mention_size(opened: Opened, spec: Spec, task: str, used: Preprocessing) -> None:
    """Says so if the model is about to run at a size that may not be its own."""
    own = own_size(opened)
    if own is None and not spec_sets_size(spec, task):
        notice(f"{opened.path} stores no input size, so TAO's default is a guess: {used.size_text}. {GUESS_ADVICE}")
    elif own and own.size_text != used.size_text:
        notice(f"The spec's input size ({used.size_text}) replaces that of {opened.path} ({own.size_text}).")


def ready_model(opened: Opened, spec: Spec, task: str) -> Detector | DeployedModel:
    return ready_detector(opened, spec, task) if isinstance(opened, Checkpoint) else opened


def ready_detector(checkpoint: Checkpoint, spec: Spec, task: str) -> Detector:
    """On the task's device."""
    for contradiction in contradictions(checkpoint, spec.model):
        notice(contradiction)
    names = display_names(checkpoint.metadata.classes)
    if untrained := [names[class_id] for class_id in checkpoint.metadata.untrained_rows]:
        notice(f"{checkpoint.path} has not been trained for {short_list(untrained)} yet.")
    return build_detector(checkpoint, spec.model).to(pick_device(getattr(spec, task).gpu_ids))


def predict_options(spec: Spec, task: str, model: Predictor) -> dict[str, Any]:
    """Keyword arguments for `predict`."""
    settings: PredictionSpec = getattr(spec, task)
    on_cpu, sides = input_device(model).type == "cpu", settings.tile_size
    return {
        "count": spec.model.num_select,
        "batch_size": settings.batch_size if settings.batch_size > 0 else spec.dataset.batch_size,
        # On a CPU, loading is a small part of the work, and workers would only take cores from the model.
        "workers": 0 if on_cpu else min(spec.dataset.workers, os.cpu_count() or 1),
        "half": settings.half and isinstance(model, Detector),  # an exported file has its own precision
        "tiling": Tiling((sides[0], sides[-1]), settings.tile_overlap) if sides else None,
        "nms_iou": settings.nms_iou,
    }


def suggested_thresholds(stored: Mapping[str, float], classes: Sequence[str], model: object) -> dict[str, float]:
    """Those of the `stored` that are for these classes. `model` names it in the error."""
    if thresholds := {name: value for name, value in stored.items() if name in classes}:
        return thresholds
    raise DinoExtendError(
        f"{model} stores no suggested thresholds for its classes. `train` stores one for each class that the "
        "model finds in dataset.val_data_sources. Give a number as the threshold instead."
    )


def measured_sources(spec: Spec) -> list[DataSource]:
    sources = spec.dataset.test_data_sources or spec.dataset.val_data_sources
    if not sources:
        raise DinoExtendError(
            f"{spec.path or 'The spec'} has no labelled images to measure on. "
            "Set dataset.test_data_sources or dataset.val_data_sources."
        )
    return sources


def labelled_data(spec: Spec, checkpoint: Checkpoint) -> EvaluationData:
    """The images to measure on."""
    data = prepare_evaluation(spec, checkpoint, measured_sources(spec))
    _keep_chosen_classes(spec, data)
    return data


def named_with_data(spec: Spec, opened: Opened) -> tuple[Opened, LabelledImages]:
    """The model, with any names that it takes from the data, and the images to measure it on."""
    if isinstance(opened, Checkpoint):
        prepared = labelled_data(spec, opened)
        return prepared.checkpoint, prepared
    data = prepare_for_columns(spec, opened.path, opened.metadata.classes, measured_sources(spec))
    _keep_chosen_classes(spec, data)
    return opened.named(data.classes), data


def _keep_chosen_classes(spec: Spec, data: LabelledImages) -> None:
    """Classes outside `dataset.eval_class_ids` count as unlabelled."""
    if spec.dataset.eval_class_ids:
        class_ids = {str(category): class_id for class_id, category in data.category_ids.items()}
        if unknown := [str(wanted) for wanted in spec.dataset.eval_class_ids if str(wanted) not in class_ids]:
            choices = short_list([f"{category} ({data.classes[class_id]})" for category, class_id in class_ids.items()])
            raise DinoExtendError(
                f"dataset.eval_class_ids has {short_list(unknown)}, but the data's ids for the model's classes "
                f"are {choices}. Choose from those, or remove the key."
            )
        chosen = {class_ids[str(wanted)] for wanted in spec.dataset.eval_class_ids}
        data.images.coverage[:, [class_id not in chosen for class_id in range(len(data.classes))]] = Coverage.UNLABELLED


def protect_inputs(outputs: Iterable[Path], spec: Spec, *checkpoints: Path) -> None:
    sources = spec.dataset.train_data_sources + spec.dataset.val_data_sources + spec.dataset.test_data_sources
    inputs = [path for path in (spec.path, *checkpoints, *(source.json_file for source in sources)) if path]
    for output in outputs:
        refuse_to_overwrite(output, inputs)
