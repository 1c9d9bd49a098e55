"""Checking the labels against the teacher's detections on a sample of the images."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from dino_extend.checkpoint.detector import teacher_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.classes import is_background, quoted
from dino_extend.core.detections import Detections
from dino_extend.core.devices import pick_device
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import Coverage
from dino_extend.data.source import Source
from dino_extend.evaluation.predict import predict_each
from dino_extend.prepare.alignment import Aligned
from dino_extend.prepare.class_advice import ASK_FOR_NAMES
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.negatives import holds_negatives
from dino_extend.prepare.start import Start
from dino_extend.spec import Spec, TrainSpec

DETECTED = 0.3  # the minimum score at which a detection votes on a box's class
CONFIDENT = 0.5  # the minimum score at which a detection with no box counts as a missing label
SAME_OBJECT = 0.5  # IoU
UNRELATED = 0.3  # IoU
MIN_CONFUSED = 3
MAX_DETECTIONS_PER_MATCH = 5  # a class with more detections per matched box matches by chance
MIN_UNBOXED = 5
UNBOXED_SHARE = 0.2

SAMPLE_SIZE = 16
_VALIDATION_SHARE = 3  # images per category, beside training sources
_MIN_VALIDATION_SAMPLE = 6
_NEW_CLASS_SHARE = MIN_CONFUSED + 1  # images per new category, beside a frozen base


@dataclass(frozen=True)
class TeacherView:
    """One image of a source, and the teacher's detections in it."""

    image: int
    detections: Detections
    overlaps: np.ndarray  # (the image's boxes, detections) IoU


def detect_old_classes(
    checkpoint: Checkpoint, spec: Spec, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device
) -> list[Detections]:
    detections = []
    for found in predict_each(teacher_detector(checkpoint, spec.model).to(device), paths, preprocessing):
        if isinstance(found, DinoExtendError) and not spec.dataset.skip_broken:  # damage that its header did not show
            raise DinoExtendError(f"{found} To go on without it, set dataset.skip_broken to true.") from found
        detections.append(Detections.empty() if isinstance(found, DinoExtendError) else found)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
    return detections


def training_device(train: TrainSpec) -> torch.device:
    """The device that Lightning will later give this process."""
    if not train.num_gpus:
        return torch.device("cpu")
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or max(train.num_gpus, len(train.gpu_ids), rank + 1)
    return pick_device([train.gpu_ids[rank] if len(train.gpu_ids) == processes else rank])


def check_by_evidence(
    start: Start,
    sources: Sequence[Aligned],
    spec: Spec,
    preprocessing: Preprocessing,
    findings: Findings,
    *,
    frozen: bool = False,
    marks_incomplete: bool = False,
    skips_new_classes: bool = False,
) -> list[Aligned]:
    """Returns `sources`. With `marks_incomplete`, a class that often lacks its boxes in one is incomplete there.

    A resumed run must decide as it did at first. So the decision depends neither on the mode that `auto` has chosen
    since, nor on the validation data, nor on the names and the order of the images.
    """
    checked = list(sources)
    new_share = (0 if skips_new_classes else _NEW_CLASS_SHARE) if frozen and not start.named_by_data else None
    sample = choose_sample(sources, start.new_ids, new_share)
    if start.checkpoint is None or not sample:
        return checked
    paths = [sources[source].images.path(image) for source, image in sample]
    trains = any(aligned.source.is_trained_on for aligned in sources)
    device = training_device(spec.train) if trains else pick_device(spec.evaluate.gpu_ids)
    detections = detect_old_classes(start.checkpoint, spec, paths, preprocessing, device)
    views = defaultdict(list)
    for (source, image), found in zip(sample, detections, strict=True):
        images, found = sources[source].images, found.above(DETECTED)
        overlaps = box_iou(torch.tensor(images.boxes[images.span(image)]), torch.tensor(found.boxes).float())
        views[source].append(TeacherView(image, found, overlaps.numpy()))
    for source, seen in views.items():
        aligned = sources[source]
        confused = _report_confusion(start, aligned, seen, Vocabulary.of(spec), frozen, findings)
        if aligned.source.is_trained_on and not confused and (tallies := _unboxed(start, aligned, seen)):
            if marks_incomplete and not _states_its_coverage(aligned.source):
                checked[source] = _as_incomplete(aligned, tallies, start.classes, findings)
            else:
                _warn_of_unboxed(aligned, tallies, start.classes, findings)
    return checked


def _votes(aligned: Aligned, views: Sequence[TeacherView]) -> dict[int, Counter[int | None]]:
    """For each category, how often its boxes were detected as each class, or as none."""
    votes: dict[int, Counter[int | None]] = defaultdict(Counter)
    for view in views:
        boxes = aligned.boxes.select(np.r_[aligned.images.span(view.image)])
        for category, overlaps in zip(boxes.categories[~boxes.crowd], view.overlaps[~boxes.crowd], strict=True):
            class_ids = view.detections.labels[overlaps >= SAME_OBJECT]  # best first
            votes[int(category)][int(class_ids[0]) if len(class_ids) else None] += 1
    return votes


def _detections_of(class_id: int, category: int, aligned: Aligned, views: Sequence[TeacherView]) -> int:
    """How many detections of `class_id` there are in the images that have a box of `category`."""
    return sum(
        int((view.detections.labels == class_id).sum())
        for view in views
        if category in aligned.boxes.categories[aligned.images.span(view.image)]
    )


def _report_confusion(
    start: Start,
    aligned: Aligned,
    views: Sequence[TeacherView],
    vocabulary: Vocabulary,
    frozen: bool,
    findings: Findings,
) -> bool:
    """Returns whether an old class was taken for another."""
    annotations, confused = aligned.source.annotations, False
    for category, votes in sorted(_votes(aligned, views).items()):
        class_id, name = aligned.class_ids[category], annotations.categories[category].name
        other, count = votes.most_common(1)[0]
        if other is None or other == class_id or count < MIN_CONFUSED or count <= votes.total() / 2:
            continue
        if other in vocabulary.class_ids(vocabulary.ancestors(name), start.classes):
            continue
        if _detections_of(other, category, aligned, views) > MAX_DETECTIONS_PER_MATCH * count:
            continue
        seen = (
            f'{annotations.origin}: the teacher detects {count} of {votes.total()} sampled boxes of "{name}" '
            f'as class {other} ("{start.classes[other]}")'
        )
        if class_id is not None and class_id in start.new_ids:
            own, old = quoted([start.classes[class_id]]), quoted([start.classes[other]])
            outcome = (
                "The frozen base will go on doing so. "
                f"To keep only the new label, set model.class_replaces: {{{own}: [{old}]}}"
                if frozen
                else "Training has to teach it the difference"
            )
            advice = f"{outcome}. If they are both, set model.class_parents: {{{own}: {old}}}"
            findings.note("new_class_resembles_old", f"{seen}. {advice}")
            continue
        confused = True
        if start.named_by_data:
            message = f"{seen}, not class {class_id}, so the data's order cannot be the model's. {ASK_FOR_NAMES}"
            findings.error("evidence", message)
        else:
            findings.warn(
                "evidence", f"{seen}, not class {class_id}. Check the category's name and the checkpoint's names."
            )
    return confused


def _unboxed(start: Start, aligned: Aligned, views: Sequence[TeacherView]) -> dict[int, str]:
    """The complete classes of which many confident detections have no box, each with its tally."""
    confident: Counter[int] = Counter()
    unboxed: Counter[int] = Counter()
    for view in views:
        images, found = aligned.images, view.detections
        span = images.span(view.image)
        counts = (found.scores >= CONFIDENT) & (images.coverage[view.image, found.labels] == Coverage.COMPLETE)
        centres, crowds = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, images.boxes[span][images.crowd[span], None]
        in_crowd = ((crowds[..., :2] <= centres) & (centres <= crowds[..., 2:])).all(-1).any(0)
        confident.update(found.labels[counts].tolist())
        unboxed.update(found.labels[counts & ~in_crowd & (view.overlaps < UNRELATED).all(0)].tolist())
    return {
        class_id: f"{count} of {confident[class_id]} for {start.classes[class_id]}"
        for class_id, count in sorted(unboxed.items())
        if count >= max(MIN_UNBOXED, UNBOXED_SHARE * confident[class_id]) and class_id in _old_ids(start)
    }


def _old_ids(start: Start) -> set[int]:
    return {class_id for class_id, name in enumerate(start.classes) if not is_background(name)} - set(start.new_ids)


def _states_its_coverage(source: Source) -> bool:
    """Negatives do too: the teacher's detections in them may be the very false positives that they were added for."""
    is_itemised = any(image.absent is not None for image in source.annotations.images)
    return source.spec.labelled_classes is not None or is_itemised or holds_negatives(source)


def _observation(aligned: Aligned, tallies: dict[int, str]) -> str:
    return (
        f"{aligned.source.annotations.origin}: in a sample, many of the teacher's confident detections have no box "
        f"({', '.join(tallies.values())})."
    )


def _as_incomplete(aligned: Aligned, tallies: dict[int, str], classes: Sequence[str], findings: Findings) -> Aligned:
    coverage = aligned.images.coverage.copy()
    labelled = [classes[class_id] for class_id in np.flatnonzero((coverage == Coverage.COMPLETE).any(0)).tolist()]
    coverage[:, list(tallies)] = np.minimum(coverage[:, list(tallies)], Coverage.INCOMPLETE)
    findings.note(
        "incomplete_labels",
        f"{_observation(aligned, tallies)} So those labels are taken as incomplete, and such objects are not taught "
        "as background. If the detections are false and every object has a box, add this line to that source:",
        [f"labelled_classes: [{quoted([name for name in labelled if not is_background(name)])}]"],
    )
    return aligned.with_coverage(coverage)


def _warn_of_unboxed(aligned: Aligned, tallies: dict[int, str], classes: Sequence[str], findings: Findings) -> None:
    names = [*aligned.source.spec.incomplete_classes, *(classes[class_id] for class_id in tallies)]
    findings.warn(
        "incomplete_labels",
        f"{_observation(aligned, tallies)} If those objects are real, they would be taught as background. "
        "Add this line to that source:",
        [f"incomplete_classes: [{quoted(names)}]"],
    )


def choose_sample(
    sources: Sequence[Aligned], new_ids: Sequence[int], new_share: int | None = None
) -> list[tuple[int, int]]:
    """(source, image) indices. Of training sources without old classes, `new_share` limits the images of each class."""
    keys = [aligned.source.key for aligned in sources]
    distinct = {number: aligned for number, aligned in enumerate(sources) if keys[number] not in keys[:number]}
    trained = {number: aligned for number, aligned in distinct.items() if aligned.source.is_trained_on}
    if not trained:
        return _in_turns(*_queues(distinct, new_ids))[:SAMPLE_SIZE]
    old, new = _queues(trained, new_ids)
    new = new if old else [queue[:new_share] for queue in new]
    sample = _in_turns(old, new)[:SAMPLE_SIZE]
    others, _ = _queues({number: aligned for number, aligned in distinct.items() if number not in trained}, new_ids)
    room = max(SAMPLE_SIZE - len(sample), _MIN_VALIDATION_SAMPLE)
    return sample + _in_turns([queue[:_VALIDATION_SHARE] for queue in others], [])[:room]


_Queues = list[list[tuple[int, int]]]


def _in_turns(old: _Queues, new: _Queues) -> list[tuple[int, int]]:
    """The categories take turns: old before new, and earlier sources first."""
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*old, *new)))))


def _queues(sources: dict[int, Aligned], new_ids: Sequence[int]) -> tuple[_Queues, _Queues]:
    """Images for each of the commonest old categories of each source, and for its new ones."""
    old: _Queues = []
    new: _Queues = []
    for number, aligned in sources.items():
        if aligned.source.is_trained_on and holds_negatives(aligned.source):  # their old objects would be background
            old.append([(number, image) for image in _drawn(aligned, np.arange(len(aligned.images)), seed=0)])
        boxes, annotations = aligned.boxes.select(~aligned.boxes.crowd), aligned.source.annotations
        categories, counts = np.unique(boxes.categories).tolist(), annotations.box_counts
        names = [category.name for category in annotations.categories]
        for seed, category in enumerate(sorted(categories, key=lambda one: (-counts[one], names[one]))[:SAMPLE_SIZE]):
            showing = np.unique(boxes.images[boxes.categories == category])
            queue = [(number, image) for image in _drawn(aligned, showing, seed)]
            (new if aligned.class_ids[category] in new_ids else old).append(queue)
    return old, new


def _drawn(aligned: Aligned, images: np.ndarray, seed: int) -> list[int]:
    """Some of the readable ones, by their content alone, and shuffled since consecutive ones often show one scene."""
    signatures = aligned.source.files.signatures[images]
    in_order = images[signatures > 0][signatures[signatures > 0].argsort(kind="stable")]
    return np.random.default_rng(seed).permutation(in_order)[:SAMPLE_SIZE].tolist()
