"""Reading the images that a checkpoint is measured on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import BACKGROUND, display_names, is_background, quoted
from dino_extend.core.display import notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.annotations import Identifier
from dino_extend.data.image_set import ImageSet
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import Aligned, align, join_images, load_sources, note_lacking, note_names_from_data
from dino_extend.prepare.class_names import Vocabulary, names_from_data
from dino_extend.prepare.decisions import with_decisions
from dino_extend.prepare.evidence import check_by_evidence
from dino_extend.prepare.leaks import unseen_images
from dino_extend.prepare.negatives import with_negatives
from dino_extend.prepare.report import raise_on_errors
from dino_extend.prepare.start import Start, StartChooser
from dino_extend.retention.disk_cache import cache_folder
from dino_extend.spec import DataSource, Spec


@dataclass(frozen=True)
class LabelledImages:
    classes: list[str]
    images: ImageSet
    image_ids: list[Identifier]  # the data set's own
    category_ids: dict[int, Identifier]  # by class id, for the classes that the data set lists
    sources: list[Source]  # that the images came from, in their order
    leaked: list[Path] = field(default_factory=list, kw_only=True)  # left out, as training sees them too
    measures_seen: bool = field(default=False, kw_only=True)  # some that training sees remain, so the metrics flatter


@dataclass(frozen=True)
class EvaluationData(LabelledImages):
    checkpoint: Checkpoint


def prepare_evaluation(spec: Spec, checkpoint: Checkpoint, sources: Sequence[DataSource]) -> EvaluationData:
    """Prints notes and warnings, and raises one DinoExtendError with all the errors."""
    if not sources:
        raise DinoExtendError("There is nothing to evaluate on. Set dataset.test_data_sources.")
    findings = Findings()
    vocabulary = Vocabulary.of(spec)
    loaded = load_sources({"test": sources}, findings, skip_broken=spec.dataset.skip_broken)
    loaded = with_decisions(loaded, spec.dataset.decisions, vocabulary, findings)
    start = StartChooser(loaded, vocabulary, spec.dataset.num_classes, findings).for_evaluation(checkpoint)
    aligned = [align(source, start.classes, vocabulary, findings) for source in loaded]
    if start.named_by_data:
        note_names_from_data(start, findings)
        check_by_evidence(start, aligned, spec, spec.preprocessing(checkpoint.metadata.preprocessing), findings)
    images = _joined(aligned, start.classes, vocabulary, findings)
    return EvaluationData(**vars(images), checkpoint=start.checkpoint or checkpoint)


def prepare_for_columns(
    spec: Spec, model: Path, known: Sequence[str | None], sources: Sequence[DataSource]
) -> LabelledImages:
    """As `prepare_evaluation`, for an ONNX file or an engine whose columns have the `known` names."""
    findings = Findings()
    vocabulary = Vocabulary.of(spec)
    loaded = load_sources({"test": sources}, findings, skip_broken=spec.dataset.skip_broken)
    loaded = with_decisions(loaded, spec.dataset.decisions, vocabulary, findings)
    classes = display_names(known)
    if None in known:
        # A data set seldom lists the background, which is column 0 by TAO's convention.
        fitted = names_from_data(known, loaded, vocabulary)
        if not fitted and (rest := names_from_data(known[1:], loaded, vocabulary)):
            fitted = [known[0] or BACKGROUND, *rest]
        if not fitted:
            raise_on_errors(findings)
            raise DinoExtendError(
                f"{model} has no class names, and the data does not list one category for each of its {len(known)} "
                "columns. Give the names from column 0, in model.classes or in a labels.txt beside it."
            )
        if known[0] is None and not is_background(fitted[0]):
            raise DinoExtendError(
                f"Is column 0 of {model} {quoted(fitted[:1])}, or the background? The file has no names. The data's "
                "order gives the first, but if it is the second, every name would be off by one. Give the names from "
                "column 0, with BG for a background, in model.classes or in a labels.txt beside it."
            )
        classes = fitted
        note_names_from_data(Start(None, classes, named_by_data=True), findings)
    return _joined([align(source, classes, vocabulary, findings) for source in loaded], classes, vocabulary, findings)


def without_leaks(data: LabelledImages, spec: Spec) -> LabelledImages:
    """For metrics that stand for unseen images: only those that the spec does not train on. Prints its warnings."""
    unread, findings = Findings(), Findings()
    by_role = {"train": spec.dataset.train_data_sources, "replay": spec.train.retention.replay_sources}
    trained = load_sources(by_role, unread, cache_folder(spec))
    if any(error.kind in ("unreadable_source", "missing_image") for error in unread.at("error")):
        notice("Some of the spec's training images cannot be read, so copies of those are not looked for.")
    kept, leaked, measures_seen = unseen_images(data.sources, trained, findings)
    for finding in findings.at("warning"):
        warn(str(finding))
    images, image_ids = data.images.select(kept), [data.image_ids[index] for index in kept]
    return replace(data, images=images, image_ids=image_ids, leaked=leaked, measures_seen=measures_seen)


def _joined(
    aligned: Sequence[Aligned], classes: list[str], vocabulary: Vocabulary, findings: Findings
) -> LabelledImages:
    raise_on_errors(findings)
    aligned = [with_negatives(part, classes, findings) for part in aligned]
    loaded = [part.source for part in aligned]
    for source in loaded:
        note_lacking(source, classes, vocabulary, findings)
    for finding in findings.at("note"):
        notice(str(finding))
    for finding in findings.at("warning"):
        warn(str(finding))
    image_ids = [image.id for source in loaded for image in source.annotations.images]
    images = join_images(aligned, len(classes))
    return LabelledImages(classes, images, image_ids, _category_ids(aligned, vocabulary), loaded)


def _category_ids(aligned: Sequence[Aligned], vocabulary: Vocabulary) -> dict[int, Identifier]:
    """Where categories share a class, one with boxes goes first, and then one that is no alias."""
    ids: dict[int, Identifier] = {}
    for part in aligned:
        annotations = part.source.annotations
        entries = zip(annotations.categories, annotations.box_counts, part.class_ids, strict=True)
        for category, _, class_id in sorted(
            entries, key=lambda entry: (not entry[1], vocabulary.is_aliased(entry[0].name))
        ):
            if class_id is not None:
                ids.setdefault(class_id, category.id)
    return ids
