"""Which detections become labels, and which ignore regions. Nothing here needs ground truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import box_convert

from dino_extend.core.boxes import box_ioa
from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.retention.pseudo_labels import PseudoLabels, make_pseudo_labels

MIN_THRESHOLD = 0.1  # or a class that the images lack would be labelled from noise
NESTED_IOA = 0.8


def best_scores(detections: Sequence[Detections], num_classes: int) -> list[float]:
    best = np.zeros(num_classes)
    for found in detections:
        np.maximum.at(best, found.labels, found.scores)
    return best.tolist()


def derive_threshold(best_score: float, share: float) -> float:
    """Models and phrases differ in how high they score, and a class's clearest object shows by how much."""
    return max(round(share * best_score, 3), MIN_THRESHOLD)


def select_labels(images: ImageSet, detections: Sequence[Detections], thresholds: Sequence[float]) -> PseudoLabels:
    """As a teacher's detections are sorted. `thresholds` are those of the first class ids."""
    labels = make_pseudo_labels(images, detections, range(len(thresholds)), dict(enumerate(thresholds)), min_score=0)
    confident, uncertain = zip(*map(_one_box_per_object, labels.confident, labels.uncertain), strict=True)
    return replace(labels, confident=list(confident), uncertain=list(uncertain))


def _one_box_per_object(confident: Detections, uncertain: Detections) -> tuple[Detections, Detections]:
    """A box inside or around a better one is mostly a part or a group, which NMS misses as their IoU is low."""
    nested, kept = _nested(confident, confident), np.zeros(len(confident), bool)
    for index in range(len(confident)):  # best first
        kept[index] = not nested[index, kept].any()
    # With a high score, it may be a second object after all.
    parts = confident[~kept], uncertain[np.flatnonzero(~_nested(uncertain, confident[kept]).any(1))]
    columns = ([getattr(part, name) for part in parts] for name in ("boxes", "scores", "labels"))
    return confident[kept], Detections(*map(np.concatenate, columns))


def _nested(first: Detections, second: Detections) -> np.ndarray:
    """(K1, K2) bool: they have one class, and either lies inside the other."""
    a, b = (box_convert(torch.from_numpy(found.boxes), "xyxy", "cxcywh") for found in (first, second))
    inside = torch.maximum(box_ioa(a[:, None], b), box_ioa(b, a[:, None])).numpy() > NESTED_IOA
    return inside & (first.labels[:, None] == second.labels)
