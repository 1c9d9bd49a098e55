"""The samples that a run begins with, made without running the old model over the whole dataset."""

from functools import cached_property
from itertools import islice

import numpy as np

from dino_extend.data.batch import Batch
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.data.sampling import BatchPlan, BatchPlanner
from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.retention.model_labels import ModelLabels
from dino_extend.spec import Spec
from dino_extend.training.data_module import DinoDataModule

PICTURES_FOR_THRESHOLDS = 64


class FirstSamples(DinoDataModule):
    def __init__(self, spec: Spec, count: int) -> None:
        super().__init__(spec)
        self.count = count

    def batches(self) -> tuple[list[Batch], list[str]]:
        """Batches that hold at least `count` samples, and the names of the rows in their targets."""
        dataset, batches = self._batches(), []
        for plan in self._plans(self.supervision.images):
            if isinstance(batch := dataset[plan], DinoExtendError):
                raise batch
            batches.append(batch)
        return batches, list(dataset.transforms.classes.values())

    @cached_property
    def model_labels(self) -> ModelLabels | None:
        """A picture's labels depend on the other pictures only through the thresholds that are not fixed."""
        if not self._distills:
            return None
        images, lacking = self.experiment.train, self._lacking()
        shown = {*islice((index for plan in self._plans(images) for index in plan.indices), self.count)}
        asked = shown.intersection(lacking)
        open_rows = sorted(set(self.old_rows) - self._fixed_thresholds().keys())
        if (images.coverage[np.ix_(sorted(asked), open_rows)] != Coverage.COMPLETE).any():
            others = np.random.default_rng(self.seed).permutation(sorted(set(lacking) - asked)).tolist()
            asked.update(others[: max(0, PICTURES_FOR_THRESHOLDS - len(asked))])
            if len(asked) < len(lacking):
                notice(
                    f"The old model runs on {len(asked)} of {len(lacking):,} pictures to estimate its thresholds. "
                    "Training uses them all, so a box that scores near a threshold may be marked otherwise there. "
                    "With train.retention.thresholds set for each old class, the sheet is exact and quicker."
                )
        return self._label(sorted(asked))

    def _plans(self, images: ImageSet) -> list[BatchPlan]:
        """Into later epochs, if the first has too few pictures."""
        planner = BatchPlanner(images.sizes, self.spec.dataset.batch_size, self.seed)
        plans: list[BatchPlan] = []
        missing = self.count
        while True:
            for plan in planner:
                plans.append(plan)
                if (missing := missing - len(plan.indices)) <= 0:
                    return plans
            planner.set_epoch(planner.epoch + 1)
