"""Linear probes on frozen features. One fits in seconds, so each image can be scored by a probe that never saw it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from dino_extend.core.batch import Targets, join_labels
from dino_extend.core.detections import Detections
from dino_extend.core.display import warn
from dino_extend.core.progress import with_progress
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import UnreadableImageError
from dino_extend.evaluation.matching import match_classes
from dino_extend.evaluation.thresholds import MIN_IMAGES, shift_to_half, suggested_threshold
from dino_extend.models.add_ons.accurate import NAME_BIAS, AccurateAddOn, voted_boxes
from dino_extend.models.add_ons.accurate.encoders import Encoders, Features
from dino_extend.models.add_ons.accurate.examples import Example, Examples
from dino_extend.retention.pseudo_labels import as_labelled
from dino_extend.training.cross_validation import assign_folds

FOLDS = 5
MAX_FITTED = 600  # images, whose features stay in memory at about 2.4 MB each
MAX_DETECTIONS = 300  # per image


class Probes:
    """Fits the accurate add-on's probe, without its refiner, to parts of `images`.

    Args:
        encoders: Those that `encode` runs.
        encode: From an image's path to its features.
        text: (classes, text width) the embeddings of the class names.
        images: With those classes.
    """

    def __init__(self, encoders: Encoders, encode: Callable[[Path], Features], text: Tensor, images: ImageSet) -> None:
        self.encoders, self.encode, self.text, self.images = encoders, encode, text, images
        self._supervision, self._device = as_labelled(images), encoders.norm.weight.device
        self._kept: dict[int, Features] = {}
        self.unreadable: set[int] = set()
        for index in with_progress(_fitted_sample(images), "Encoding the labelled images"):
            if features := self._features(index):
                self._kept[index] = Features(*(part.to("cpu", torch.float16) for part in features))

    def fit(self, indices: Sequence[int] | np.ndarray) -> AccurateAddOn:
        """With no image, it knows only the names."""
        with torch.random.fork_rng(devices=[]):
            add_on = AccurateAddOn(len(self.text), self.encoders).to(self._device).eval()
        add_on.probe.text.copy_(self.text)
        if examples := [Example(self._kept[at], self._targets(at)) for at in map(int, indices) if at in self._kept]:
            add_on.probe.fit(Examples(lambda image, _: examples[image], len(examples), 1, self._device))
        return add_on

    def out_of_fold(self, folds: int = FOLDS) -> tuple[list[Detections], dict[int, float]]:
        """Each image's detections, and the shifts of the logits by which 0.5 has become each class's best threshold."""
        fold_of, found = assign_folds(self.images, folds), [Detections.empty()] * len(self.images)
        for fold in with_progress(np.unique(fold_of).tolist(), "Cross-validating"):
            add_on = self.fit(np.flatnonzero(fold_of != fold))
            for index in with_progress(np.flatnonzero(fold_of == fold).tolist(), "Scoring the labelled images"):
                if features := self._features(index):
                    found[index] = detect(add_on, features, self.images.sizes[index])
        matches = match_classes(self.images, found)
        thresholds = {class_id: suggested_threshold(each, MIN_IMAGES) for class_id, each in matches.items()}
        shifts = {class_id: shift_to_half(threshold) for class_id, threshold in thresholds.items() if threshold}
        return [each.shifted(shifts) for each in found], shifts

    def _features(self, index: int) -> Features | None:
        if index in self._kept:
            return Features(*(part.to(self._device) for part in self._kept[index]))
        if index not in self.unreadable:
            try:
                return self.encode(self.images.path(index))
            except UnreadableImageError as error:
                self.unreadable.add(index)
                warn(f"Skipped. {error}")
        return None

    def _targets(self, index: int) -> Targets:
        labels = self._supervision.labels(index)
        boxes = box_convert(labels.boxes / torch.tensor(self.images.sizes[index]).tile(2), "xyxy", "cxcywh")
        return join_labels([labels._replace(boxes=boxes)], torch.tensor(self._supervision.exhaustive[index])[None])


@torch.no_grad()
def detect(add_on: AccurateAddOn, features: Features, size: Sequence[int] | np.ndarray) -> Detections:
    """In an image of this (width, height)."""
    logits = add_on.probe(features)
    chosen = logits.amax(-1).topk(add_on.num_queries).indices[..., None]
    logits, boxes = (part.take_along_dim(chosen, dim=1) for part in (logits, features.boxes.float()))
    boxes = voted_boxes(logits, boxes)
    scores = add_on.suppress(logits + NAME_BIAS, boxes, 0.0)[0].sigmoid().cpu()  # (queries, classes)
    top, width = scores.flatten().topk(min(MAX_DETECTIONS, scores.numel())), scores.shape[1]
    corners = box_convert(boxes[0].cpu()[top.indices // width], "cxcywh", "xyxy").clamp(0, 1)
    pixels = corners * torch.tensor(size).tile(2)
    return Detections(*(part.numpy().copy() for part in (pixels, top.values, top.indices % width)))


def _fitted_sample(images: ImageSet) -> list[int]:
    """All, or so many that the classes take turns, so that a rare one keeps its images."""
    order, turns = np.random.default_rng(0).permutation(len(images)), np.full(len(images), np.inf)
    owners = images.owners()
    groups = [owners[images.class_ids == class_id] for class_id in np.unique(images.class_ids)]
    for group in (*groups, np.setdiff1d(order, owners)):  # images without objects take a turn too
        own = order[np.isin(order, group)]
        turns[own] = np.minimum(turns[own], np.arange(len(own)))
    return sorted(turns.argsort(kind="stable")[:MAX_FITTED].tolist())
