"""Everything that happens to a spec before the first training step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.checkpoint.add_on_file import open_extended
from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.detector import architecture_of, contradictions
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import published_size
from dino_extend.core.classes import read_class_names, require_class
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.data.source_media import report_media
from dino_extend.prepare import checks
from dino_extend.prepare.alignment import (
    Aligned,
    align,
    join_images,
    load_sources,
    note_ids_for_tao,
    note_lacking,
    note_names_from_data,
)
from dino_extend.prepare.checks import summarise_classes, try_transforms
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.decisions import with_decisions
from dino_extend.prepare.evidence import check_by_evidence
from dino_extend.prepare.input_size import check_input_size, is_unknown, size_to_train_at
from dino_extend.prepare.leaks import split_images
from dino_extend.prepare.negatives import holds_negatives, with_negatives
from dino_extend.prepare.parents import check_parents
from dino_extend.prepare.report import Report, summarise_source
from dino_extend.prepare.start import Start, StartChooser, with_named_classes
from dino_extend.retention.auto import Choice, first_choice
from dino_extend.retention.disk_cache import cache_folder
from dino_extend.retention.strategy import STRATEGIES, Retention
from dino_extend.spec import DataSource, Spec
from dino_extend.spec.values import keeps_old_classes


@dataclass(frozen=True)
class Experiment:
    """Fit to train on only if `report.ok`."""

    checkpoint: Checkpoint | None
    classes: list[str]
    training_size: Preprocessing
    train: ImageSet  # the training sources, then the replay sources
    replay: np.ndarray  # (training images,) bool
    val: ImageSet | None
    report: Report
    retention: Retention
    held_out: ImageSet  # replay images that are not in `train`
    baseline_preprocessing: Preprocessing  # what suits the starting model, so that a loss from another size shows
    former_train: ImageSet  # this and the next are as earlier releases knew them, with no source taken as negatives
    former_val: ImageSet | None
    choice: Choice  # of the mode, as far as it can be made without the teacher
    leaked: list[Path]  # validation images that training sees too, which are not in `val`
    measures_seen: bool  # training sees every validation image, so `val` has them all, and its metrics flatter
    learnt_digests: set[str]  # a sample of the images that the add-ons which train on have learnt from already

    @property
    def preprocessing(self) -> Preprocessing:
        """The result's. A frozen base keeps its own size."""
        is_frozen = not self.retention.trains_old_weights
        return self.training_size.sized_as(self.baseline_preprocessing) if is_frozen else self.training_size


def prepare_training(spec: Spec, *, as_released: bool = False) -> Experiment:
    """Read and check the checkpoint and the data. Problems go to the report; none is raised.

    `as_released` gives the training images and the coverage that a run stored by an earlier release began with.
    """
    findings = Findings()
    if not spec.dataset.train_data_sources:
        findings.error("no_sources", "dataset.train_data_sources is empty. Give it an image_dir and a json_file.")
    sources, checkpoint = training_sources(spec), spec.train.pretrained_model_path
    will_validate = bool(sources["val"] or spec.train.folds)
    return prepare(spec, sources, checkpoint, findings, as_released, will_validate)[0]


def training_sources(spec: Spec) -> dict[str, Sequence[DataSource]]:
    return {
        "train": spec.dataset.train_data_sources,
        "replay": spec.train.retention.replay_sources,
        "val": spec.dataset.val_data_sources,
    }


def prepare(
    spec: Spec,
    by_role: Mapping[str, Sequence[DataSource]],
    checkpoint: Path | None,
    findings: Findings,
    as_released: bool = False,
    will_validate: bool = False,
) -> tuple[Experiment, list[Aligned]]:
    """The experiment, and each of its sources. With no training source, it is checked as for evaluation.

    A run that `will_validate` finds out then which old classes fire on the new ones, and saves the time here.
    """
    vocabulary = Vocabulary.of(spec)
    sources = load_sources(by_role, findings, cache_folder(spec), skip_broken=spec.dataset.skip_broken)
    for source in sources:
        report_media(source, findings)
    is_plain = spec.train.retention.mode == "off"
    sources = with_decisions(sources, spec.dataset.decisions, vocabulary, findings, takes_incomplete=not is_plain)
    trains = bool(by_role["train"])
    deciding = [source for source in sources if source.is_trained_on or not trains]
    start = _choose_start(
        spec, checkpoint, StartChooser(deciding, vocabulary, spec.dataset.num_classes, findings), trains
    )

    stated = [align(source, start.classes, vocabulary, findings) for source in sources]
    aligned = [with_negatives(part, start.classes, findings) for part in stated]
    trained = [part for part in aligned if part.source.is_trained_on]
    train = join_images(trained, len(start.classes))
    replay = np.repeat([part.source.role == "replay" for part in trained], [len(part.images) for part in trained])
    add_ons, counts = start.checkpoint.metadata.add_ons if start.checkpoint else (), train.box_counts()
    learnt = {digest for config in add_ons if counts[list(config.columns)].any() for digest in config.trained_on}
    split = split_images(aligned, spec, findings, learnt, as_released=as_released)
    kept = split.trained
    choice = Choice("distill")
    if start.settled and trains and not vocabulary.lacking(deciding, start.classes):
        with findings.catching("discards_add_on"):
            choice = first_choice(spec, start.checkpoint, train)
    elif spec.train.retention.mode != "auto":
        choice = Choice(spec.train.retention.mode)
    strategy = STRATEGIES[choice.mode]
    retention = strategy(spec, start.checkpoint, start.classes, train.select(kept), replay[kept].astype(bool))
    preprocessing = spec.preprocessing(size_to_train_at(retention))
    if trains and not choice.needs_evidence:
        retention.check_spec(findings)
    baseline = preprocessing
    if start.settled:
        _check_against_model(retention, start, aligned, vocabulary, preprocessing, findings)
    if start.settled and start.checkpoint:
        with findings.catching("checkpoint"):
            baseline = check_input_size(retention, aligned, preprocessing, findings)
            # The same whatever the mode, and whether or not a resumed run has pinned a probed size.
            is_own = published_size(start.checkpoint) or (trains and is_unknown(start.checkpoint, spec))
            size = preprocessing.sized_as(baseline) if is_own else preprocessing
            is_frozen, marks = not retention.trains_old_weights, keeps_old_classes(spec) and not as_released
            aligned = check_by_evidence(
                start,
                aligned,
                spec,
                size,
                findings,
                frozen=is_frozen,
                marks_incomplete=marks,
                skips_new_classes=will_validate,
            )
            train = join_images([part for part in aligned if part.source.is_trained_on], len(start.classes))
            retention = replace(retention, images=train.select(kept))
    classes = summarise_classes(start, train)
    if start.settled and trained and not vocabulary.lacking(deciding, start.classes):
        _check_something_to_learn(train, deciding, findings)
        check_parents(spec, start, vocabulary, findings)
        checks.check_new_classes(classes, findings)
        retention.check_data({one.name: one.gaps() for one in classes if one.at_risk}, findings)
    if trains:
        try_transforms(spec.dataset.augmentation.transforms, train, start.classes, findings)

    summaries = [summarise_source(part, start, vocabulary) for part in aligned]
    report = Report((start.checkpoint and start.checkpoint.path) or checkpoint, classes, summaries, findings)
    val = split.validation_images(aligned, len(start.classes))
    former = retention.images, val
    if any(map(holds_negatives, sources)):
        stated_train = join_images([part for part in stated if part.source.is_trained_on], len(start.classes))
        former = stated_train.select(kept), split.validation_images(stated, len(start.classes))
    experiment = Experiment(
        start.checkpoint,
        start.classes,
        preprocessing,
        retention.images,
        retention.is_replay,
        val,
        report,
        retention,
        train.select(split.held_out),
        baseline,
        *former,
        choice,
        split.leaked,
        split.measures_seen,
        learnt,
    )
    return experiment, aligned


def _choose_start(spec: Spec, path: Path | None, chooser: StartChooser, trains: bool) -> Start:
    with chooser.findings.catching("checkpoint"):
        if path is None:
            return chooser.without_detector(
                [*read_class_names(spec.model.classes), *spec.model.add_classes] if spec.model.classes else ()
            )
        checkpoint = open_extended(path, spec.model.classes, (spec.train if trains else spec.evaluate).add_ons)
        checkpoint = with_named_classes(checkpoint, spec.model.add_classes) if trains else checkpoint
        if trains and (
            spec.train.fresh_classes or (not keeps_old_classes(spec) and chooser.asks_for_fewer(checkpoint))
        ):
            return chooser.with_fresh_classes(checkpoint)
        return chooser.for_training(checkpoint) if trains else chooser.for_evaluation(checkpoint)
    return Start(None, [], settled=False)


def _check_against_model(
    retention: Retention,
    start: Start,
    aligned: Sequence[Aligned],
    vocabulary: Vocabulary,
    preprocessing: Preprocessing,
    findings: Findings,
) -> None:
    spec = retention.spec
    note_names_from_data(start, findings)
    if spec.dataset.num_classes not in (None, len(start.classes)):
        message = f"dataset.num_classes is {spec.dataset.num_classes}, but the model has {len(start.classes)} classes."
        findings.note("spec_contradiction", f"{message} The model's number is used.")
    _check_thresholds(spec, start.classes, findings)
    if retention.layout.framework == "TAO":
        note_ids_for_tao(aligned, len(start.classes), findings)
    for part in aligned:
        if not part.source.is_trained_on:
            note_lacking(part.source, start.classes, vocabulary, findings)
    with findings.catching("checkpoint"):
        if start.checkpoint:
            num_queries = architecture_of(start.checkpoint, spec.model).num_queries
            for text in contradictions(start.checkpoint, spec.model):
                findings.note("spec_contradiction", text)
            checks.check_swap(start.checkpoint, retention, preprocessing)
        else:
            num_queries = architecture_from_spec(spec.model, len(start.classes)).num_queries
        for part in aligned:
            checks.check_box_counts(part, num_queries, findings)
            checks.check_box_sizes(part, start.classes, preprocessing, findings)
            checks.check_background_images(part, start.classes, findings)


def _check_thresholds(spec: Spec, classes: Sequence[str], findings: Findings) -> None:
    for name in spec.train.retention.thresholds:
        try:
            require_class(classes, name)
        except DinoExtendError as error:
            findings.error("unknown_declared_class", f"train.retention.thresholds: {error}")


def _check_something_to_learn(train: ImageSet, sources: Sequence[Source], findings: Findings) -> None:
    if not train.box_counts().any():
        origins = (str(source.annotations.origin) for source in sources)
        findings.error("no_boxes", "The training data has no boxes to learn from. Export it with its labels.", origins)
