"""A run's validation passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.core.devices import gather
from dino_extend.data.image_set import ImageSet
from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.matching import match_classes
from dino_extend.evaluation.metrics import mean_of_measured
from dino_extend.evaluation.thresholds import MIN_IMAGES, shift_to_half, suggested_threshold
from dino_extend.evaluation.verdict import DEFAULT_THRESHOLD
from dino_extend.models.extended import Extended
from dino_extend.models.protocol import Student
from dino_extend.training.data_module import DinoDataModule


class Validation:
    """The detections of the current validation pass, and the metrics of earlier passes."""

    def __init__(self, data: DinoDataModule) -> None:
        self.data = data
        self.history: list[dict[str, Any]] = []
        self.comparison: Comparison | None = None
        self.step: int | None = None  # the optimizer step at which `comparison` was measured
        self._suggested: dict[str, float] = {}  # the latest pass's thresholds, by class name
        self._found: dict[int, Detections] = {}  # by image number: this rank's share

    @property
    def thresholds(self) -> dict[str, float]:
        """The latest pass's. The starting model's stay where that had too little evidence, or the class is frozen."""
        start, retention = self.data.experiment.checkpoint, self.data.retention
        stored = start.metadata.thresholds if start else {}
        frozen = set() if retention.trains_old_weights else {retention.classes[each] for each in retention.old_ids}
        defaults = {retention.classes[each]: DEFAULT_THRESHOLD for each in retention.new_ids if self.history}
        known = defaults | stored | self._suggested | {name: stored[name] for name in frozen.intersection(stored)}
        return {name: known[name] for name in self.data.experiment.classes if name in known}

    def add(self, image: int, found: Detections) -> None:
        self._found[image] = found

    def discard_pass(self) -> None:
        self._found = {}

    def resume(self, history: list[dict[str, Any]], thresholds: dict[str, float]) -> None:
        self.history, self._suggested = history, thresholds

    def score_pass(self, epochs_done: int, step: int, model: Student) -> dict[str, float]:
        """Compare all ranks' detections with the teacher's, and return the metrics to log."""
        found, images = gather(self._found), self.data.experiment.val
        if not found or images is None:
            return {}
        if len(found) < len(images):  # the trainer limits validation, so score only the images that it ran
            images = images.select(range(len(found)))
        comparison = self._score(images, self.data.detect_baseline()[: len(found)], found, model, epochs_done, step)
        metrics = {
            "val_score": comparison.selection_score,
            "val_mAP": comparison.means()["mAP"],
            "val_mAP50": mean_of_measured(change.after.ap50 for change in comparison.changes),
            **{f"val_AP/{change.name}": change.after.ap for change in comparison.changes},
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def score_folds(self, found: Mapping[int, Detections], epochs_done: int, step: int, model: Student) -> None:
        """`found` has the add-ons' out-of-fold detections, by training image. The frozen rest is as it was before."""
        images, retention = self.data.experiment.train.select(list(found)), self.data.retention
        before, learnt_ids = self.data.detect_before(images.paths()), [*retention.new_ids, *retention.continued_ids]
        pairs = zip(before, found.values(), strict=True)
        joined = (
            Detections.join([old.of_classes(retention.old_ids), new.of_classes(learnt_ids)]) for old, new in pairs
        )
        after = [each[np.argsort(-each.scores, kind="stable")] for each in joined]
        self.comparison = replace(
            self._score(images, before, after, model, epochs_done, step), folds=self.data.spec.train.folds
        )

    def _score(
        self,
        images: ImageSet,
        before: Sequence[Detections],
        after: Sequence[Detections],
        model: Student,
        epochs_done: int,
        step: int,
    ) -> Comparison:
        """Calibrates the add-ons that learn."""
        classes, retention = self.data.experiment.classes, self.data.retention
        if isinstance(model, Extended):
            shifts = _calibration(images, after, classes, retention.old_ids)
            model.shift_logits(shifts)
            after = [each.shifted(shifts) for each in after]
        comparison = compare_detections(
            images,
            classes,
            before,
            after,
            retention.old_ids,
            self.history,
            earlier=self.comparison,
            continued_ids=retention.continued_ids,
        )
        self.comparison, self.step = comparison.recorded_at(epochs_done), step
        self.history = list(self.comparison.history)
        self._suggested = {each.name: each.threshold for each in comparison.changes if each.threshold is not None}
        return self.comparison


def _calibration(
    images: ImageSet, found: Sequence[Detections], classes: Sequence[str], old_ids: Sequence[int]
) -> dict[int, float]:
    """What to add to the logits of the classes that learn, so that 0.5 is the threshold of each.

    A new class has no threshold that is worth keeping, so a few boxes are enough.
    """
    learning = images.with_classes(sorted(set(range(len(classes))) - set(old_ids)))
    thresholds = {
        each: suggested_threshold(matches, MIN_IMAGES) for each, matches in match_classes(learning, found).items()
    }
    return {class_id: shift_to_half(threshold) for class_id, threshold in thresholds.items() if threshold}
