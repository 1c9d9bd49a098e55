"""The one step at which categories become class ids: by name, source by source."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dino_extend.core.classes import is_background, nearest, quoted, short_quoted
from dino_extend.core.display import Table
from dino_extend.core.findings import Findings, counted
from dino_extend.data.annotations import Annotations, Boxes, ImageRecord
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.data.source import Source, load_source
from dino_extend.prepare.class_advice import object_in_class_zero
from dino_extend.prepare.class_names import Vocabulary, in_id_order
from dino_extend.prepare.parents import with_parent_boxes
from dino_extend.prepare.start import Start
from dino_extend.spec import DataSource


@dataclass(frozen=True)
class Aligned:
    source: Source
    class_ids: list[int | None]  # of each category; None if it is ignored or the model lacks it
    boxes: Boxes  # the source's own form of the boxes in `images`, in the same order
    images: ImageSet
    with_parents: ImageSet  # the same, and a box of its parent class on each object of a kind

    def with_coverage(self, coverage: np.ndarray) -> "Aligned":
        images, with_parents = (replace(part, coverage=coverage) for part in (self.images, self.with_parents))
        return replace(self, images=images, with_parents=with_parents)


def align(source: Source, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings) -> Aligned:
    annotations = source.annotations
    class_ids = vocabulary.class_ids((category.name for category in annotations.categories), classes)
    box_class_ids = class_id_array(class_ids)[annotations.boxes.categories]
    boxes = annotations.boxes.select(box_class_ids >= 0)

    def declared(key: str) -> list[int]:
        return _declared_classes(source, key, classes, vocabulary, findings)

    labelled = None if source.spec.labelled_classes is None else declared("labelled_classes")
    images = ImageSet(
        encoded_paths=np.array([os.fsencode(path) for path in source.files.paths], dtype=bytes),
        sizes=source.files.sizes,
        coverage=coverage_of(source, class_ids, classes, labelled, declared("incomplete_classes")),
        starts=np.searchsorted(boxes.images, np.arange(len(annotations.images) + 1)),
        boxes=boxes.corners.astype(np.float32),
        class_ids=box_class_ids[box_class_ids >= 0],
        crowd=boxes.crowd,
    )
    if unseen := [
        classes[class_id]
        for class_id in np.flatnonzero(images.box_counts()).tolist()
        if is_background(classes[class_id])
    ]:
        message = f"{annotations.origin} has boxes of {short_quoted(unseen)}, which stands for no object."
        findings.warn("background_boxes", f"{message} Rename that category, or add it to dataset.ignore_classes.")
    return Aligned(source, class_ids, boxes, images, with_parent_boxes(images, source, classes, vocabulary))


def note_lacking(source: Source, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings) -> None:
    """Outside training, a class that the model lacks does no harm."""
    if lacking := vocabulary.lacking([source], classes):
        message = f"{source.annotations.origin} has boxes of {short_quoted(lacking)}, which the model lacks."
        findings.note("unknown_class", f"{message} They are left out.")


def note_ids_for_tao(parts: Sequence[Aligned], num_classes: int, findings: Findings) -> None:
    """One line on what TAO, which takes a category's id as its class id, would make of the run's COCO files."""
    harms = {part.source.annotations.origin: harm for part in parts if (harm := _harm_in_tao(part, num_classes))}
    if harms:
        origin, harm = next(iter(harms.items()))
        others = f" (and {counted(len(harms) - 1, 'more file')})" if len(harms) > 1 else ""
        message = f"Categories are matched by name. TAO goes by id, and with {origin}{others} would {harm}"
        findings.note("ids_remapped", f"{message}; `validate --write-fixed DIR` writes copies for it.")


def _harm_in_tao(aligned: Aligned, num_classes: int) -> str | None:
    if aligned.source.annotations.format != "coco":
        return None
    class_id_of = dict(zip(aligned.source.annotations.categories, aligned.class_ids, strict=True))
    for category, boxes in reversed(in_id_order(aligned.source)):
        if boxes and class_id_of[category] not in (None, category.position):
            if category.position is not None and 0 <= category.position < num_classes:
                return f"learn {quoted([category.name])} as class {category.id}, not {class_id_of[category]}"
            return f"crash on id {category.id} ({quoted([category.name])})"
    return None


def _declared_classes(
    source: Source, key: str, classes: Sequence[str], vocabulary: Vocabulary, findings: Findings
) -> list[int]:
    names = getattr(source.spec, key)
    class_ids = vocabulary.class_ids(names, classes)
    listed = [category.name for category in source.annotations.categories]
    for name, class_id, category in zip(names, class_ids, Vocabulary({}, ()).class_ids(names, listed), strict=True):
        if class_id is None and category is None and classes and not vocabulary.is_ignored(name):
            hint = f' Did you mean "{close}"?' if (close := nearest(name, [*classes, *listed])) else ""
            message = f'{key} of {source.annotations.origin} has "{name}", which neither the model nor the file has.'
            findings.add("error" if source.is_trained_on else "note", "unknown_declared_class", message + hint)
    return [class_id for class_id in class_ids if class_id is not None]


def coverage_of(
    source: Source,
    class_ids: Sequence[int | None],
    classes: Sequence[str],
    labelled: Sequence[int] | None,
    incomplete: Sequence[int],
) -> np.ndarray:
    """(images, classes) Coverage. `class_ids` has one entry per category; the last two hold the spec's classes."""
    annotations = source.annotations
    with_boxes = [class_id for category in source.boxed_categories if (class_id := class_ids[category]) is not None]
    by_source = _levels(len(classes), with_boxes if labelled is None else labelled, incomplete)
    coverage = np.tile(by_source, (len(annotations.images), 1))

    # Where an image lists the classes found absent, as in LVIS, those that it does not mention are unlabelled.
    itemised = np.array([image.absent is not None for image in annotations.images], dtype=bool)
    coverage[itemised] = _levels(len(classes), labelled or [], incomplete)

    box_class_ids = class_id_array(class_ids)[annotations.boxes.categories]
    images, box_class_ids = annotations.boxes.images[box_class_ids >= 0], box_class_ids[box_class_ids >= 0]
    checked = itemised[images] & ~np.isin(box_class_ids, incomplete)
    at_least = np.where(checked, Coverage.COMPLETE, Coverage.INCOMPLETE)
    coverage[images, box_class_ids] = np.maximum(coverage[images, box_class_ids], at_least)

    categories_of_class = Counter(class_ids)
    for index, image in enumerate(annotations.images):
        if image.absent or image.not_exhaustive:
            _apply_statements(coverage[index], image, class_ids, categories_of_class)
    if annotations.format == "fiftyone":
        _mark_merged_incomplete(coverage, annotations, class_ids, labelled or [])
    coverage[:, [class_id for class_id, name in enumerate(classes) if is_background(name)]] = Coverage.COMPLETE
    return coverage


def class_id_array(class_ids: Sequence[int | None]) -> np.ndarray:
    """-1 stands for None."""
    return np.array([-1 if class_id is None else class_id for class_id in class_ids], dtype=np.int64)


def _levels(count: int, complete: Sequence[int], incomplete: Sequence[int]) -> np.ndarray:
    levels = np.full(count, Coverage.UNLABELLED, dtype=np.uint8)
    levels[list(complete)] = Coverage.COMPLETE
    levels[list(incomplete)] = Coverage.INCOMPLETE
    return levels


def _mark_merged_incomplete(
    coverage: np.ndarray, annotations: Annotations, class_ids: Sequence[int | None], labelled: Sequence[int]
) -> None:
    """With aliases, a verified Man says nothing of the women, so his box alone does not make Person complete."""
    images, boxes = annotations.images, annotations.boxes
    for class_id in {
        class_id for class_id, count in Counter(class_ids).items() if class_id is not None and count > 1
    } - set(labelled):
        verified = np.ones(len(images), dtype=bool)
        for category in np.flatnonzero(class_id_array(class_ids) == class_id).tolist():
            known = np.array([one.absent is None or category in one.absent for one in images], dtype=bool)
            known[boxes.images[boxes.categories == category]] = True
            verified &= known
        coverage[~verified, class_id] = np.minimum(coverage[~verified, class_id], Coverage.INCOMPLETE)


def _apply_statements(
    levels: np.ndarray, image: ImageRecord, class_ids: Sequence[int | None], categories_of_class: Counter[int | None]
) -> None:
    # With aliases, "no Man here" does not yet mean "no Person here".
    for class_id, count in Counter(class_ids[category] for category in image.absent or ()).items():
        if class_id is not None and count == categories_of_class[class_id]:
            levels[class_id] = Coverage.COMPLETE
    for category in image.not_exhaustive:
        if (class_id := class_ids[category]) is not None:
            levels[class_id] = Coverage.INCOMPLETE


def load_sources(
    by_role: Mapping[str, Sequence[DataSource]],
    findings: Findings,
    cache: Path | None = None,
    *,
    skip_broken: bool | None = None,
) -> list[Source]:
    """The sources that can be read. One that has two roles is read once. A replay video's frames go to `cache`."""
    sources: list[Source] = []
    for role, specs in by_role.items():
        for spec in specs:
            same = next((source for source in sources if source.spec == spec and source.role != "replay"), None)
            with findings.catching("unreadable_source"):
                source = same or load_source(role, spec, findings, cache, skip_broken=skip_broken)
                sources.append(replace(source, role=role) if same else source)
    return sources


def join_images(parts: Sequence[Aligned], num_classes: int) -> ImageSet:
    nothing = ImageSet(
        encoded_paths=np.zeros(0, dtype=bytes),
        sizes=np.zeros((0, 2), dtype=np.int64),
        coverage=np.zeros((0, num_classes), dtype=np.uint8),
        starts=np.zeros(1, dtype=np.int64),
        boxes=np.zeros((0, 4), dtype=np.float32),
        class_ids=np.zeros(0, dtype=np.int64),
        crowd=np.zeros(0, dtype=bool),
    )
    return ImageSet.join([nothing, *(part.with_parents for part in parts)])


def note_names_from_data(start: Start, findings: Findings) -> None:
    if start.named_by_data:
        table = Table(("class id", "name"), list(enumerate(start.classes))).shortened("`validate --json` lists all.")
        message = "The unnamed classes take their names from the data, in id order. model.classes overrides this."
        findings.note("names_from_data", f"{message}\n{table}".replace("\n", "\n    "))
        if start.checkpoint and start.checkpoint.layout.background_first and not is_background(start.classes[0]):
            findings.error("no_background", object_in_class_zero(start.checkpoint, start.classes))
