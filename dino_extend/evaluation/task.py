"""What `evaluate`, `inference` and `compare` take from a spec."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dino_extend.checkpoint.architecture import contradictions
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import Checkpoint, open_checkpoint
from dino_extend.classes import display_names, short_list
from dino_extend.data.image_set import Coverage
from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError
from dino_extend.experiment import EvaluationData, prepare_evaluation
from dino_extend.files import refuse_to_overwrite
from dino_extend.messages import notice
from dino_extend.model import Detector
from dino_extend.spec import DataSource, Spec


def checkpoint_path(spec: Spec, task: str) -> Path:
    """The task's own checkpoint, else the one that training left."""
    if path := getattr(spec, task).checkpoint:
        return path
    latest = spec.task_dir("train") / "dino_model_latest.pth"
    if not latest.is_file():
        raise DinoExtendError(
            f"{task}.checkpoint is not set, and training has left no {latest}. Add {task}.checkpoint=PATH."
        )
    notice(f"{task}.checkpoint is not set, so {latest} is used.")
    return latest


def open_named(path: Path, spec: Spec) -> Checkpoint:
    """`model.classes` describes the starting model, so it does not rename a file that we wrote with all its names."""
    if spec.model.classes is not None:
        with suppress(DinoExtendError):  # such as a labels.txt that does not fit, which model.classes replaces
            checkpoint = open_checkpoint(path)
            if checkpoint.metadata.preprocessing and None not in checkpoint.metadata.classes:
                return checkpoint
    return open_checkpoint(path, spec.model.classes)


def ready_detector(checkpoint: Checkpoint, spec: Spec, task: str) -> Detector:
    """On the task's device."""
    for contradiction in contradictions(checkpoint, spec.model):
        notice(contradiction)
    names = display_names(checkpoint.metadata.classes)
    if untrained := [names[row] for row in checkpoint.metadata.untrained_rows]:
        notice(f"{checkpoint.path} has not been trained for {short_list(untrained)} yet.")
    return build_detector(checkpoint, spec.model).to(pick_device(getattr(spec, task).gpu_ids))


def predict_options(spec: Spec, task: str, model: Detector) -> dict[str, Any]:
    """Keyword arguments for `predict`."""
    own_batch_size = getattr(spec, task).batch_size
    on_cpu = next(model.parameters()).device.type == "cpu"
    return {
        "count": spec.model.num_select,
        "batch_size": own_batch_size if own_batch_size > 0 else spec.dataset.batch_size,
        # On a CPU, loading is a sliver of the work, and workers would only take cores from the model.
        "workers": 0 if on_cpu else min(spec.dataset.workers, os.cpu_count() or 1),
    }


def measured_sources(spec: Spec) -> list[DataSource]:
    sources = spec.dataset.test_data_sources or spec.dataset.val_data_sources
    if not sources:
        raise DinoExtendError(
            f"{spec.path or 'The spec'} has no labelled pictures to measure on. "
            "Set dataset.test_data_sources or dataset.val_data_sources."
        )
    return sources


def labelled_data(spec: Spec, checkpoint: Checkpoint) -> EvaluationData:
    """The pictures to measure on. Classes outside `dataset.eval_class_ids` count as unlabelled."""
    data = prepare_evaluation(spec, checkpoint, measured_sources(spec))
    if spec.dataset.eval_class_ids:
        rows = {str(category): row for row, category in data.category_ids.items()}
        if unknown := [str(wanted) for wanted in spec.dataset.eval_class_ids if str(wanted) not in rows]:
            choices = short_list([f"{category} ({data.classes[row]})" for category, row in rows.items()])
            raise DinoExtendError(
                f"dataset.eval_class_ids has {short_list(unknown)}, but the data's ids for the model's classes "
                f"are {choices}. Choose from those, or remove the key."
            )
        chosen = {rows[str(wanted)] for wanted in spec.dataset.eval_class_ids}
        data.images.coverage[:, [row not in chosen for row in range(len(data.classes))]] = Coverage.UNLABELLED
    return data


def protect_inputs(outputs: Iterable[Path], spec: Spec, *checkpoints: Path) -> None:
    sources = spec.dataset.train_data_sources + spec.dataset.val_data_sources + spec.dataset.test_data_sources
    inputs = [path for path in (spec.path, *checkpoints, *(source.json_file for source in sources)) if path]
    for output in outputs:
        refuse_to_overwrite(output, inputs)
