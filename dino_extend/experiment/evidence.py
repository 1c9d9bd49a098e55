"""Holding the labels against what the old model sees in a few of the pictures."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from dino_extend.checkpoint.detector import old_detector
from dino_extend.checkpoint.store import Checkpoint
from dino_extend.classes import is_background
from dino_extend.data.findings import Findings
from dino_extend.data.image_set import Coverage
from dino_extend.devices import pick_device
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.predict import predict
from dino_extend.experiment.advice import ASK_FOR_NAMES, quoted
from dino_extend.experiment.alignment import Aligned
from dino_extend.experiment.sample import choose_sample
from dino_extend.experiment.start import Start
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import Spec, TrainSpec

DETECTED = 0.3  # the score from which a detection says what a box holds
CONFIDENT = 0.5  # the score from which a detection with no box counts against the labels
SAME_OBJECT = 0.5  # IoU
UNRELATED = 0.3  # IoU
FEWEST_CONFUSED = 3
SCATTER = 5  # detections of a row for each box that it hits; beyond that, the hits are luck
FEWEST_UNBOXED = 5
UNBOXED_SHARE = 0.2


@dataclass(frozen=True)
class Sighting:
    """One picture of a source, and the old model's detections in it."""

    picture: int
    detections: Detections
    overlaps: np.ndarray  # (the picture's boxes, detections) IoU


def detect_old_classes(
    checkpoint: Checkpoint, spec: Spec, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device
) -> list[Detections]:
    """The only place where validation runs a model."""
    detections = predict(old_detector(checkpoint, spec.model).to(device), paths, preprocessing)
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
    start: Start, sources: Sequence[Aligned], spec: Spec, preprocessing: Preprocessing, findings: Findings
) -> None:
    sample = choose_sample(sources, start.new_rows)
    if start.checkpoint is None or not sample:
        return
    paths = [sources[source].images.path(picture) for source, picture in sample]
    trains = any(aligned.source.is_trained_on for aligned in sources)
    device = training_device(spec.train) if trains else pick_device(spec.evaluate.gpu_ids)
    detections = detect_old_classes(start.checkpoint, spec, paths, preprocessing, device)
    sightings = defaultdict(list)
    for (source, picture), found in zip(sample, detections, strict=True):
        images, found = sources[source].images, found.above(DETECTED)
        overlaps = box_iou(torch.tensor(images.boxes[images.span(picture)]), torch.tensor(found.boxes).float())
        sightings[source].append(Sighting(picture, found, overlaps.numpy()))
    for source, seen in sightings.items():
        confused = _report_confusion(start, sources[source], seen, findings)
        if sources[source].source.is_trained_on and not confused:
            _report_unboxed(start, sources[source], seen, findings)


def _votes(aligned: Aligned, sightings: Sequence[Sighting]) -> dict[int, Counter[int | None]]:
    """For each category, how often its boxes were detected as each row, or as none."""
    votes: dict[int, Counter[int | None]] = defaultdict(Counter)
    for sighting in sightings:
        boxes = aligned.boxes.select(np.r_[aligned.images.span(sighting.picture)])
        for category, overlaps in zip(boxes.categories[~boxes.crowd], sighting.overlaps[~boxes.crowd], strict=True):
            rows = sighting.detections.rows[overlaps >= SAME_OBJECT]  # best first
            votes[int(category)][int(rows[0]) if len(rows) else None] += 1
    return votes


def _detections_of(row: int, category: int, aligned: Aligned, sightings: Sequence[Sighting]) -> int:
    """How many detections of `row` there are in the pictures that have a box of `category`."""
    return sum(
        int((sighting.detections.rows == row).sum())
        for sighting in sightings
        if category in aligned.boxes.categories[aligned.images.span(sighting.picture)]
    )


def _report_confusion(start: Start, aligned: Aligned, sightings: Sequence[Sighting], findings: Findings) -> bool:
    """Returns whether an old class was taken for another."""
    annotations, confused = aligned.source.annotations, False
    for category, votes in sorted(_votes(aligned, sightings).items()):
        row, name = aligned.rows[category], annotations.categories[category].name
        other, count = votes.most_common(1)[0]
        if other is None or other == row or count < FEWEST_CONFUSED or count <= votes.total() / 2:
            continue
        if _detections_of(other, category, aligned, sightings) > SCATTER * count:
            continue
        seen = (
            f'{annotations.origin}: the old model detects {count} of {votes.total()} sampled boxes of "{name}" '
            f'as row {other} ("{start.classes[other]}")'
        )
        if row in start.new_rows:
            findings.note("new_class_resembles_old", f"{seen}. Training has to teach it the difference.")
            continue
        confused = True
        if start.named_by_data:
            message = f"{seen}, not row {row}, so the data's order cannot be that of the rows. {ASK_FOR_NAMES}"
            findings.error("evidence", message)
        else:
            findings.warn("evidence", f"{seen}, not row {row}. Check the category's name and the checkpoint's names.")
    return confused


def _report_unboxed(start: Start, aligned: Aligned, sightings: Sequence[Sighting], findings: Findings) -> None:
    confident: Counter[int] = Counter()
    unboxed: Counter[int] = Counter()
    for sighting in sightings:
        images, found = aligned.images, sighting.detections
        span = images.span(sighting.picture)
        counts = (found.scores >= CONFIDENT) & (images.coverage[sighting.picture, found.rows] == Coverage.COMPLETE)
        centres, crowds = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, images.boxes[span][images.crowd[span], None]
        in_crowd = ((crowds[..., :2] <= centres) & (centres <= crowds[..., 2:])).all(-1).any(0)
        confident.update(found.rows[counts].tolist())
        unboxed.update(found.rows[counts & ~in_crowd & (sighting.overlaps < UNRELATED).all(0)].tolist())
    rows = [
        row
        for row, count in sorted(unboxed.items())
        if count >= max(FEWEST_UNBOXED, UNBOXED_SHARE * confident[row]) and not is_background(start.classes[row])
    ]
    if rows:
        names = [start.classes[row] for row in rows]
        tallies = ", ".join(f"{unboxed[row]} of {confident[row]} for {start.classes[row]}" for row in rows)
        findings.warn(
            "incomplete_labels",
            f"{aligned.source.annotations.origin}: in a sample, many of the old model's confident detections have no "
            f"box ({tallies}). If those objects are real, they would be taught as background. "
            "Add this line to that source:",
            [f"incomplete_classes: [{quoted([*aligned.source.spec.incomplete_classes, *names])}]"],
        )
