"""`dino-extend view` and `export_coco`, which both need FiftyOne."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.checkpoint.detector import teacher_detector
from dino_extend.checkpoint.store import Checkpoint, ClassesSource, open_checkpoint
from dino_extend.checkpoint.surgery import with_names
from dino_extend.core.classes import display_names, find_class, is_background, quoted, read_class_names, short_list
from dino_extend.core.detections import Detections
from dino_extend.core.devices import pick_device
from dino_extend.core.display import logger, notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import counted
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.data.readers.fiftyone import connect
from dino_extend.data.source import Source
from dino_extend.deploy import tasks
from dino_extend.evaluation.outcomes import forgotten_objects
from dino_extend.evaluation.predict import predict
from dino_extend.fiftyone_bridge import review
from dino_extend.fiftyone_bridge.coco_folder import CocoFolder, checked_source, require_unused, write_coco_folder
from dino_extend.fiftyone_bridge.review import Split, build_dataset, forgotten_first
from dino_extend.models import Detector
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.spec import DataSource, SpecSource, load_spec
from dino_extend.spec.overrides import with_paths
from dino_extend.spec.view_stages import is_collection, source_keys
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.run_folder import data_to_look_at


@dataclass(frozen=True, repr=False)
class ViewResult:
    dataset: Any  # a fiftyone.Dataset of its own
    view: Any  # of that dataset, forgotten objects first
    session: Any | None  # None if the App was not started

    def __repr__(self) -> str:
        counts = [counted(len(self.dataset), "image")]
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
    add_ons: AddOnsSource = (),
    port: int = 5151,
    wait: bool = False,
    launch: bool = True,
) -> ViewResult:
    """Open the FiftyOne App on the labels, both models' predictions and the pseudo-labels, forgotten objects first.

    The models run on the validation images or, if there are none, on the training images. Everything goes into
    a new, temporary dataset, so a FiftyOne dataset that the spec names is only read.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        checkpoint: The new model. By default the one that this spec trained, if it has been trained.
        add_ons: Add-on files for `checkpoint`. Without that, they are for the starting model, as in `train`.
        port: The App's port, on 127.0.0.1.
        wait: Keep the App open until Ctrl-C, and then close it. A script needs this; a notebook does not.
        launch: False builds the dataset and the view without starting the App.

    Returns:
        FiftyOne's `.dataset`, `.view` and `.session`.
    """
    for_start, for_new = ([], as_paths(add_ons)) if checkpoint else (as_paths(add_ons), [])
    spec = load_spec(spec, with_paths(overrides, "train.add_ons", for_start), task="view")
    connect()
    if launch:
        review.free_the_port(port)  # before the models run, which takes a while
    with working("Building the dataset"):
        data = data_to_look_at(spec)
        dataset = build_dataset(_splits(data, _new_checkpoint(data, checkpoint, for_new)), data.experiment.classes)
        ranked = forgotten_first(dataset)
    result = ViewResult(dataset, ranked, review.launch_app(ranked, port) if launch else None)
    if launch and wait:
        logger.info("%s\nPress Ctrl-C to close it.", result)
        review.serve_until_interrupted(result.session)
    return result


def _new_checkpoint(data: DinoDataModule, given: str | Path | None, add_ons: AddOnsSource) -> Checkpoint | None:
    latest, classes = tasks.trained_checkpoint(data.spec), data.experiment.classes
    if given is None and not latest.is_file():
        notice(f"Training has left no {latest}, so there is no new model to show.")
        return None
    checkpoint = tasks.open_named(Path(given or latest), data.spec, add_ons)
    if None not in checkpoint.metadata.classes:
        return checkpoint
    if checkpoint.num_classes != len(classes):
        raise DinoExtendError(
            f"{checkpoint.path} has no class names, and {checkpoint.num_classes} classes where this spec's model has "
            f"{len(classes)}. List its names in a labels.txt beside it."
        )
    notice(f"{checkpoint.path} has no class names, so its classes are taken to be those of this spec's model.")
    return with_names(checkpoint, classes)


def _splits(data: DinoDataModule, new: Checkpoint | None) -> list[Split]:
    experiment = data.experiment
    tags = np.where(experiment.replay, "replay", "train").tolist()
    train = Split(experiment.train, tags, pseudo_labels=data.make_targets().pseudo_labels)
    if not experiment.val:
        return [_with_predictions(train, data, new)]
    return [_with_predictions(Split(experiment.val, ["val"] * len(experiment.val)), data, new), train]


def _with_predictions(split: Split, data: DinoDataModule, new: Checkpoint | None) -> Split:
    spec, experiment = data.spec, data.experiment
    if experiment.checkpoint:
        teacher = teacher_detector(experiment.checkpoint, spec.model).to(pick_device(spec.evaluate.gpu_ids))
        split = replace(split, old_model=_run(teacher, experiment.baseline_preprocessing, split, data, "old"))
    if new:
        preprocessing = tasks.preprocessing(new, spec, "evaluate", experiment.preprocessing)
        model = tasks.ready_detector(new, spec, "evaluate")
        split = replace(split, new_model=_run(model, preprocessing, split, data, "new"))
    if split.old_model is None or split.new_model is None:
        return split
    return replace(
        split, forgotten=forgotten_objects(split.images, split.old_model, split.new_model, data.retention.new_ids)
    )


def _run(
    model: Detector, preprocessing: Preprocessing, split: Split, data: DinoDataModule, age: str
) -> list[Detections]:
    """Detections with the class ids of the spec's model, without the background."""
    options = tasks.predict_options(data.spec, "evaluate", model)
    found = predict(model, split.images.paths(), preprocessing, progress=f"Running the {age} model", **options)
    places = (None if is_background(name) else find_class(data.experiment.classes, name) for name in model.classes)
    class_ids = {own: class_id for own, class_id in enumerate(places) if class_id is not None}
    return [detections.renumbered(class_ids) for detections in found]


@working("Exporting")
def export_coco(
    samples: Any,
    output_dir: str | Path,
    *,
    classes: ClassesSource | None = None,
    checkpoint: str | Path | None = None,
    label_field: str | None = None,
) -> CocoFolder:
    """Write a FiftyOne dataset or view as COCO, with the model's class ids as category ids, as TAO needs.

    Copies the images to `data/` and writes `labels.json`. Crowd flags are kept, and Open Images' verified classes
    become LVIS's fields. The folder appears whole or not at all.

    Args:
        samples: A dataset, a view, or a dataset's name.
        output_dir: A new or empty folder.
        classes: The class names, from class id 0: a list, a file, `peoplenet` or `coco`.
        checkpoint: A checkpoint to take the classes from. If it has no names, give `classes` too.
        label_field: The field that holds the boxes. By default, the only one.

    Returns:
        `.image_dir` and `.json_file`, both as `.source` for a spec, and the counts `.images` and `.boxes`.
    """
    if not (is_collection(samples) or (samples and isinstance(samples, str))):
        raise DinoExtendError(f"samples is {samples!r:.80}. Give a FiftyOne dataset, a view, or a dataset's name.")
    names, folder = _class_names(classes, checkpoint), Path(output_dir).expanduser().absolute()
    require_unused(folder)
    keys = {"fiftyone": samples} if isinstance(samples, str) else source_keys(samples)
    source = checked_source(DataSource.model_validate({**keys, "label_field": label_field}))
    _require_classes(source, names)
    return write_coco_folder(source, names, folder, f"{source.annotations.origin} with the rows as category ids")


def _class_names(classes: ClassesSource | None, checkpoint: str | Path | None) -> list[str]:
    if checkpoint is not None:
        known = open_checkpoint(checkpoint, classes).metadata.classes
        if None in known:
            raise DinoExtendError(f"{checkpoint} has no class names. Give them too, from class id 0, as `classes`.")
        return display_names(known)
    if not classes:
        raise DinoExtendError("The category ids are a model's class ids. Give `checkpoint`, or names as `classes`.")
    names = read_class_names(classes)
    if not is_background(names[0]):
        notice(f'"{names[0]}" gets id 0. If the model has a background class, as TAO\'s do, start with BG.')
    return names


def _require_classes(source: Source, classes: Sequence[str]) -> None:
    if lacking := Vocabulary({}, ()).lacking([source], classes):
        raise DinoExtendError(
            f"{source.annotations.origin} has boxes of {quoted(lacking)}, but the classes are {short_list(classes)}. "
            "For a new class, give the checkpoint that `remap` wrote, or add its name to `classes`. "
            "To rename boxes or leave them out, export a view from `map_labels` or `filter_labels`."
        )
