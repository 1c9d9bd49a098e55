"""`dino-extend view`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.checkpoint.detector import old_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.surgery import with_names
from dino_extend.classes import find_row, is_background
from dino_extend.data.findings import counted
from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation import task
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.forgotten import forgotten_objects
from dino_extend.evaluation.predict import predict
from dino_extend.fiftyone_bridge import app
from dino_extend.fiftyone_bridge.database import connect
from dino_extend.fiftyone_bridge.review import Split, build_dataset, forgotten_first
from dino_extend.messages import logger, notice
from dino_extend.model import Detector
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import SpecSource, load_spec
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.run_folder import RunFolder


@dataclass(frozen=True, repr=False)
class ViewResult:
    dataset: Any  # a fiftyone.Dataset of its own
    view: Any  # of that dataset, forgotten objects first
    session: Any | None  # None if the App was not started

    def __repr__(self) -> str:
        counts = [counted(len(self.dataset), "picture")]
        if self.dataset.has_sample_field("forgotten"):
            counts.append(counted(self.dataset.sum("forgotten_count"), "forgotten object"))
        counts.append(counted(self.dataset.sum("model_labelled_count"), "model-labelled box"))
        text = f'FiftyOne dataset "{self.dataset.name}": {", ".join(counts)}.'
        return f"{text}\nApp: {self.session.url}" if self.session else text


def view(
    spec: SpecSource,
    overrides: Sequence[str] = (),
    *,
    checkpoint: str | Path | None = None,
    port: int = 5151,
    wait: bool = False,
    launch: bool = True,
) -> ViewResult:
    """Open the FiftyOne App on the labels, both models' predictions and the model-made labels, forgotten objects first.

    The models run on the validation pictures or, if there are none, on the training pictures. Everything goes into
    a new, temporary dataset, so a FiftyOne dataset that the spec names is only read.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        checkpoint: The new model. By default the one that this spec trained, if it has been trained.
        port: The App's port, on 127.0.0.1.
        wait: Keep the App open until Ctrl-C, and then close it. A script needs this; a notebook does not.
        launch: False builds the dataset and the view without starting the App.

    Returns:
        FiftyOne's `.dataset`, `.view` and `.session`.
    """
    spec = load_spec(spec, overrides, task="view")
    connect()
    if launch:
        app.free_the_port(port)  # before the models run, which takes a while
    data = DinoDataModule(spec)
    dataset = build_dataset(_splits(data, _new_checkpoint(data, checkpoint)), data.experiment.classes)
    ranked = forgotten_first(dataset)
    result = ViewResult(dataset, ranked, app.launch_app(ranked, port) if launch else None)
    if launch and wait:
        logger.info("%s\nPress Ctrl-C to close it.", result)
        app.serve_until_interrupted(result.session)
    return result


def _new_checkpoint(data: DinoDataModule, given: str | Path | None) -> Checkpoint | None:
    latest, classes = RunFolder(data.spec.task_dir("train")).latest, data.experiment.classes
    if given is None and not latest.is_file():
        notice(f"Training has left no {latest}, so there is no new model to show.")
        return None
    checkpoint = task.open_named(Path(given or latest), data.spec)
    if None not in checkpoint.metadata.classes:
        return checkpoint
    if checkpoint.num_classes != len(classes):
        raise DinoExtendError(
            f"{checkpoint.path} has no class names, and {checkpoint.num_classes} rows where this spec's model has "
            f"{len(classes)}. List its names in a labels.txt beside it."
        )
    notice(f"{checkpoint.path} has no class names, so its rows are taken to be those of this spec's model.")
    return with_names(checkpoint, classes)


def _splits(data: DinoDataModule, new: Checkpoint | None) -> list[Split]:
    experiment = data.experiment
    tags = np.where(experiment.replay, "replay", "train").tolist()
    train = Split(experiment.train, tags, model_labels=data.model_labels)
    if not experiment.val:
        return [_with_predictions(train, data, new)]
    return [_with_predictions(Split(experiment.val, ["val"] * len(experiment.val)), data, new), train]


def _with_predictions(split: Split, data: DinoDataModule, new: Checkpoint | None) -> Split:
    spec, experiment = data.spec, data.experiment
    if experiment.checkpoint:
        model = old_detector(experiment.checkpoint, spec.model).to(pick_device(spec.evaluate.gpu_ids))
        split = replace(split, old_model=_run(model, experiment.preprocessing, split, data, "old"))
    if new:
        preprocessing = spec.preprocessing(new.metadata.preprocessing or experiment.preprocessing)
        model = task.ready_detector(new, spec, "evaluate")
        split = replace(split, new_model=_run(model, preprocessing, split, data, "new"))
    if split.old_model is None or split.new_model is None:
        return split
    return replace(split, forgotten=forgotten_objects(split.images, split.old_model, split.new_model, data.new_rows))


def _run(
    model: Detector, preprocessing: Preprocessing, split: Split, data: DinoDataModule, age: str
) -> list[Detections]:
    """Detections in the rows of the spec's model, without the background."""
    options = task.predict_options(data.spec, "evaluate", model)
    found = predict(model, split.images.paths(), preprocessing, progress=f"Running the {age} model", **options)
    places = (None if is_background(name) else find_row(data.experiment.classes, name) for name in model.classes)
    rows = {own: row for own, row in enumerate(places) if row is not None}
    return [detections.renumbered(rows) for detections in found]
