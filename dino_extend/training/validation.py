"""What validation found: in this pass, and over the run."""

from dataclasses import replace
from typing import Any

from dino_extend.evaluation.comparison import Comparison, compare_detections
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.metrics import mean_of_measured
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.ranks import gather


class ValidationRecord:
    def __init__(self, data: DinoDataModule) -> None:
        self.data = data
        self.found: dict[int, Detections] = {}  # by picture number: this rank's share of the pass under way
        self.history: list[dict[str, Any]] = []
        self.comparison: Comparison | None = None
        self.step: int | None = None  # the optimiser step whose weights `comparison` is of

    def discard_pass(self) -> None:
        self.found = {}

    def score_pass(self, epochs_done: int, step: int) -> dict[str, float]:
        """Compare all ranks' detections with the starting model's, and return the figures to log."""
        found, images, classes = gather(self.found), self.data.experiment.val, self.data.experiment.classes
        if not found or images is None:
            return {}
        if len(found) < len(images):  # the trainer limits validation, so score the pictures that it got to
            images = images.select(range(len(found)))
        comparison = compare_detections(images, classes, self.data.baseline[: len(found)], found, self.data.old_rows)
        per_class = {change.name: change.after.ap for change in comparison.changes}
        earlier = [entry for entry in self.history if entry["epoch"] < epochs_done]
        self.history = [*earlier, {"epoch": epochs_done, "ap": per_class}]
        self.comparison, self.step = replace(comparison, history=self.history), step
        figures = {
            "val_score": comparison.selection_score,
            "val_mAP": comparison.means()["mAP"],
            "val_mAP50": mean_of_measured(change.after.ap50 for change in comparison.changes),
            **{f"val_AP/{name}": ap for name, ap in per_class.items()},
        }
        return {name: value for name, value in figures.items() if value is not None}
