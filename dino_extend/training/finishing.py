"""Refits the output layers when a run ends, and takes that back if the run is made longer."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.predict import with_progress
from dino_extend.model import Detector
from dino_extend.model.layers import evaluating
from dino_extend.retention.refit import Sighting, choose_pictures, refit, sight
from dino_extend.spec.values import keeps_old_classes
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.ranks import map_across_ranks


class Finish:
    def __init__(self, detector: Detector, data: DinoDataModule) -> None:
        self.detector, self.data = detector, data
        # A branch numbers its own classes from 0.
        self.rows = list(range(len(data.new_rows))) if detector.branches else data.new_rows
        self.replaced: dict[str, Tensor] = {}  # the head's tensors as they were before the refit

    def apply(self) -> None:
        spec, head = self.data.spec, self.detector.newest_head
        wanted = spec.train.retention.refit and keeps_old_classes(spec) and spec.train.optim.lr > 0
        if not (wanted and self.rows) or spec.train.is_dry_run:
            return
        with evaluating(self.detector):
            seen = map_across_ranks(self._sight, choose_pictures(self.data.supervision, self.rows))
        # Weights that have diverged are reported when they are next used.
        sightings = [one for one in seen if one and one.logits.isfinite().all() and one.boxes.isfinite().all()]
        if sightings:
            before = {name: tensor.clone() for name, tensor in head.state_dict().items()}
            refit(head, sightings, self.rows)
            self.replaced = {
                name: old for name, old in before.items() if not torch.equal(old, head.get_parameter(name))
            }

    def undo(self) -> None:
        if self.replaced:
            self.detector.newest_head.load_state_dict(self.replaced, strict=False)
            self.replaced = {}

    def _sight(self, pictures: Sequence[int]) -> list[Sighting | None]:
        supervision, preprocessing = self.data.supervision, self.data.experiment.preprocessing
        seen: list[Sighting | None] = [None] * len(pictures)
        for place, index in enumerate(with_progress(pictures, "Refitting the new classes")):
            with suppress(DinoExtendError):  # training has already named an unreadable picture
                seen[place] = sight(self.detector, supervision, index, preprocessing, self.rows)
        return seen
