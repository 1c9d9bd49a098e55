"""The teacher's boxes, for the classes that an image's own labels do not cover."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou, nms

from dino_extend.core.classes import short_list
from dino_extend.core.coco import CocoWriter
from dino_extend.core.detections import Detections, coco_boxes, indices_by_class
from dino_extend.core.display import Table, notice, warn
from dino_extend.core.progress import working
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet

SAME_OBJECT_IOU = 0.6
SUSPECT_IOU = 0.35  # with an object of a new class, which the teacher boxes loosely if it mistakes it
MIN_SCORE = 0.1  # below this, a box is background
THRESHOLD_RANGE = (0.3, 0.5)
IGNORE_SHARE = 0.4  # of a class's threshold
CONFIRMING_SHARE = 0.75  # of a class's threshold, which a detection must reach in the second view
CLEAR_SCORE = 0.5
MIN_OBJECTS = 5  # fewer cannot hold a class in place, and may all be mistakes
HOW_TO_SHOW = (
    "so distillation has nothing to keep them with. Add images that show them, labelled or not, as "
    "train.retention.replay_sources, or set train.retention.mode to exact."
)


@dataclass(frozen=True)
class PseudoLabels:
    """One entry per image in each list."""

    confident: list[Detections]  # become targets
    uncertain: list[Detections]  # become ignore regions: neither object nor background
    thresholds: dict[int, float]  # by class id
    clear_counts: np.ndarray  # (classes,) the confident detections that score CLEAR_SCORE in both views

    def counts(self, class_id: int) -> tuple[int, int]:
        """The confident and the uncertain boxes of a class."""
        confident, uncertain = self._counts
        return confident[class_id], uncertain[class_id]

    @cached_property
    def _counts(self) -> list[list[int]]:
        labels = (Detections.join([Detections.empty(), *kind]).labels for kind in (self.confident, self.uncertain))
        return [np.bincount(each, minlength=len(self.clear_counts)).tolist() for each in labels]


@working("Filtering the pseudo-labels")
def make_pseudo_labels(
    images: ImageSet,
    detections: Sequence[Detections],
    class_ids: Sequence[int],
    fixed_thresholds: Mapping[int, float],
    second_view: Sequence[Detections] | None = None,
    min_score: float = MIN_SCORE,
) -> PseudoLabels:
    """Sort the teacher's detections of the classes `class_ids`. A real box always wins over them.

    Given the detections in a `second_view` of each image, only those that recur there can become pseudo-labels.
    """
    class_count = images.coverage.shape[1]
    is_old = np.isin(np.arange(class_count), class_ids)
    plausible = (found[is_old[found.labels] & (found.scores >= min_score)] for found in detections)
    candidates = [_candidates(images, index, found) for index, found in enumerate(plausible)]
    leading = [_best_class_of_each_object(found) for found in candidates]
    scores = np.concatenate([found.scores[best] for found, best in zip(candidates, leading, strict=True)])
    scored_ids = np.concatenate([found.labels[best] for found, best in zip(candidates, leading, strict=True)])
    by_class = indices_by_class(scored_ids, class_count)
    thresholds = {
        class_id: fixed_thresholds.get(class_id, derive_threshold(scores[by_class[class_id]])) for class_id in class_ids
    }

    confident, uncertain, clear_counts = [], [], np.zeros(class_count, np.int64)
    threshold_of = np.array([thresholds.get(class_id, np.inf) for class_id in range(class_count)])
    for index, (found, best) in enumerate(zip(candidates, leading, strict=True)):
        threshold = threshold_of[found.labels]
        again = found.scores if second_view is None else _scores_again(found, second_view[index])
        recurs = (found.scores >= threshold) & (again >= CONFIRMING_SHARE * threshold)
        sure = best & recurs & ~_near_new_object(images, index, found, is_old)
        confident.append(found[sure])
        np.add.at(clear_counts, found.labels[sure & (np.minimum(found.scores, again) >= CLEAR_SCORE)], 1)
        uncertain.append(found[~sure & (found.scores >= IGNORE_SHARE * threshold)])
    return PseudoLabels(confident, uncertain, thresholds, clear_counts)


def _scores_again(found: Detections, again: Detections) -> np.ndarray:
    """(K,) each detection's best score in `again`, for the same class and place."""
    overlaps = box_iou(torch.from_numpy(found.boxes), torch.from_numpy(again.boxes)).numpy()
    same = (overlaps > SAME_OBJECT_IOU) & (found.labels[:, None] == again.labels)
    return (same * again.scores).max(axis=1, initial=0)


def derive_threshold(scores: np.ndarray) -> float:
    """Half of what the class's clear objects score, since models and classes differ in how high they go."""
    low, high = THRESHOLD_RANGE
    plausible = scores[scores >= low]
    return float(np.clip(np.quantile(plausible, 0.9) / 2, low, high)) if len(plausible) else low


def _candidates(images: ImageSet, index: int, found: Detections) -> Detections:
    """One box per object and class, where the image's labels neither cover the class nor hold the object."""
    has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
    found = found[has_area & (images.coverage[index, found.labels] != Coverage.COMPLETE)]
    boxes, scores, class_ids = map(torch.from_numpy, (found.boxes, found.scores, found.labels))
    distinct = batched_nms(boxes, scores, class_ids, SAME_OBJECT_IOU)
    span = images.span(index)
    # Whatever its class: this is what stops a new object from being taught as the old class that it resembles.
    real = torch.from_numpy(images.boxes[span][~images.crowd[span]])
    taken = (box_iou(boxes[distinct], real) > SAME_OBJECT_IOU).any(1)
    return found[distinct[~taken].numpy()]


def _near_new_object(images: ImageSet, index: int, found: Detections, is_old: np.ndarray) -> np.ndarray:
    """(K,) bool. Such a box may be that object or a true neighbour, so it can be at most an ignore region."""
    span = images.span(index)
    new = images.boxes[span][~images.crowd[span] & ~is_old[images.class_ids[span]]]
    return (box_iou(torch.from_numpy(found.boxes), torch.from_numpy(new)) > SUSPECT_IOU).any(1).numpy()


def _best_class_of_each_object(found: Detections) -> np.ndarray:
    """(K,) bool. The teacher often gives one object a second, weaker class, which must not become a target."""
    best = np.zeros(len(found), dtype=bool)
    best[nms(torch.from_numpy(found.boxes), torch.from_numpy(found.scores), SAME_OBJECT_IOU).numpy()] = True
    return best


def as_labelled(images: ImageSet, negatives: np.ndarray | bool = False) -> Supervision:
    """A class has background only in the images that are labelled for it, and its `negatives` (images, classes)."""
    complete = images.coverage == Coverage.COMPLETE
    # A class that is complete nowhere must learn its background somewhere, or it would fire on everything.
    fallback = (images.coverage == Coverage.INCOMPLETE) & ~complete.any(0)
    return replace(Supervision.plain(images), exhaustive=complete | fallback | negatives)


def with_pseudo_labels(real: Supervision, labels: PseudoLabels) -> Supervision:
    """The teacher answers for its classes wherever the real labels do not."""
    images = real.images
    made = [*labels.confident, *labels.uncertain]
    counts = [len(found) for found in made]
    owners = np.concatenate([images.owners(), np.tile(np.arange(len(images)), 2).repeat(counts)])
    order = owners.argsort(kind="stable")

    def merged(real_column: np.ndarray, made_columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([real_column, *made_columns])[order]

    together = replace(
        images,
        starts=np.searchsorted(owners[order], np.arange(len(images) + 1)),
        boxes=merged(images.boxes, [found.boxes for found in made]),
        class_ids=merged(images.class_ids, [found.labels for found in made]),
        crowd=merged(images.crowd, [np.zeros(sum(counts), bool)]),
    )
    exhaustive = real.exhaustive.copy()
    exhaustive[:, list(labels.thresholds)] = True
    return Supervision(
        together,
        scores=merged(real.scores, [found.scores for found in made]),
        is_pseudo=merged(real.is_pseudo, [np.ones(sum(counts), bool)]),
        ignored=merged(real.ignored, [np.repeat([False, True], len(images)).repeat(counts)]),
        exhaustive=exhaustive,
    )


def absent_classes(images: ImageSet, labels: PseudoLabels) -> list[int]:
    """The old classes of which neither the labels nor the teacher find more than a few objects."""
    real = images.box_counts()
    return [class_id for class_id in labels.thresholds if real[class_id] + labels.clear_counts[class_id] < MIN_OBJECTS]


def describe(images: ImageSet, labels: PseudoLabels, classes: Sequence[str], advice: str = HOW_TO_SHOW) -> None:
    """`advice` ends the warning about old classes that the images lack."""
    absent, has_gaps = absent_classes(images, labels), (images.coverage != Coverage.COMPLETE).any(0)
    lines = [
        (classes[class_id], f"{threshold:.2f}", *labels.counts(class_id))
        for class_id, threshold in labels.thresholds.items()
        if has_gaps[class_id] and any(labels.counts(class_id))
    ]
    if lines:
        table = Table(("class", "threshold", "pseudo-labels", "ignore regions"), lines).shortened(
            "These have the most pseudo-labels. train.retention.write_labels writes them all.",
            [-confident for _, _, confident, _ in lines],
        )
        notice(f"The teacher labelled what the training labels lack:\n{table}")
    if absent:
        warn(
            f"The training images hardly show {short_list([classes[class_id] for class_id in absent])} (fewer than "
            f"{MIN_OBJECTS} clear objects each), {advice}"
        )


def write_coco(path: Path, images: ImageSet, labels: PseudoLabels, classes: Sequence[str]) -> None:
    """Category ids are class ids, and file names are full paths, since the images may come from several folders."""
    description = "Model-labelled by the starting detector. No person has checked these boxes."
    coco = CocoWriter({class_id: classes[class_id] for class_id in labels.thresholds}, description)
    for index, (width, height) in enumerate(images.sizes.tolist()):
        coco.add_image(index + 1, file_name=str(images.path(index)), width=width, height=height)
    add_to_coco(coco, labels)
    coco.write(path)


def add_to_coco(coco: CocoWriter, labels: PseudoLabels, first_category_id: int = 0) -> None:
    """Image ids count from 1. An ignore region is a crowd, which every COCO tool keeps and none takes for an object."""
    for uncertain, per_image in ((False, labels.confident), (True, labels.uncertain)):
        for image_id, found in enumerate(per_image, 1):
            for box, (_, score, class_id) in zip(coco_boxes(found.boxes), found.entries(), strict=True):
                coco.add_box(
                    image_id,
                    class_id + first_category_id,
                    [round(value, 2) for value in box],
                    area=round(box[2] * box[3], 2),
                    iscrowd=uncertain,
                    score=round(score, 4),
                    model_labelled=True,
                    doubtful=uncertain,
                )
