"""The Lightning data module."""

import secrets
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from dino_extend.checkpoint.detector import old_detector
from dino_extend.classes import is_background, require_row
from dino_extend.data.dataset import Supervision, TrainingBatches, ValidationPictures
from dino_extend.data.image_set import Coverage
from dino_extend.data.sampling import BatchPlanner
from dino_extend.data.transforms import KEY
from dino_extend.devices import pick_device
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.detections import Detections
from dino_extend.evaluation.predict import predict_each
from dino_extend.experiment import prepare_training
from dino_extend.messages import logger, notice
from dino_extend.retention import review, supervision
from dino_extend.retention.model_labels import LOWEST_SCORE, ModelLabels, make_model_labels
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.values import PLAIN_SHARE_KEY, value_of
from dino_extend.training.ranks import map_across_ranks, rank_and_count
from dino_extend.training.workers import leave_signals_to_parent, worker_count

NO_DETECTIONS = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))
TEACHER_DETECTIONS = 300  # a picture; generous, since the rest is taught as background


class DinoDataModule(LightningDataModule):
    """The data of a spec, checked as `validate` checks it and completed by the old model.

    Args:
        spec: A spec file, a mapping, or the result of `load_spec`.
        overrides: `key=value` strings, as on the command line.

    Raises:
        DinoExtendError: With every problem that validation found.
    """

    def __init__(self, spec: SpecSource, overrides: Sequence[str] = ()) -> None:
        super().__init__()
        self.spec = load_spec(spec, overrides, task="train")
        self.experiment = prepare_training(self.spec)
        logger.info("%s", self.experiment.report.without_errors())
        self.experiment.report.raise_on_errors()
        self.seed = self.spec.train.seed if self.spec.train.seed >= 0 else secrets.randbits(31)
        self.plain_share: float = value_of(self.spec, PLAIN_SHARE_KEY)
        self._start = (0, 0)  # the epoch, and the batches of it that are done
        checkpoint, classes = self.experiment.checkpoint, self.experiment.classes
        self.new_rows = list(checkpoint.metadata.untrained_rows if checkpoint else range(len(classes)))
        self.old_rows = [
            row for row, name in enumerate(classes) if row not in self.new_rows and not is_background(name)
        ]

    @cached_property
    def baseline(self) -> list[Detections]:
        """What the starting model detects in the validation pictures."""
        paths = self.experiment.val.paths() if self.experiment.val else []
        count, lowest = self.spec.model.num_select, self.spec.train.conf_threshold
        return self._ask_old_model(paths, count, lowest, "Measuring the starting model")

    @cached_property
    def model_labels(self) -> ModelLabels | None:
        """What the old model adds to the training labels, in `distill` mode."""
        if not self._distills:
            return None
        labels = self._label(self._lacking())
        review.describe(self.experiment.train, labels, self.experiment.classes)
        return labels

    @cached_property
    def supervision(self) -> Supervision:
        mode, images = self.spec.train.retention.mode, self.experiment.train
        if mode == "off":
            return supervision.plain(images)
        if mode == "exact":
            return self._branch_supervision()
        if self.model_labels is None:
            return supervision.as_labelled(images)
        return supervision.with_model_labels(images, self.model_labels)

    def setup(self, stage: str) -> None:
        if self.trainer:  # with train.seed -1, each rank has drawn its own
            self.seed = self.trainer.strategy.broadcast(self.seed)
        # The ranks share the old model's work, so all must ask for it at the same point.
        _ = self.baseline, stage == "fit" and self.supervision

    def train_dataloader(self) -> DataLoader:
        rank, ranks = rank_and_count()
        planner = BatchPlanner(self.supervision.images.sizes, self.spec.dataset.batch_size, self.seed, ranks, rank)
        planner.start_at(*self._start)
        batches, workers = self._batches(), self._workers
        if workers and not batches.transforms.can_run_in_workers:
            notice(
                f"{KEY} names code in this session, which loader workers cannot reach here, so pictures are loaded "
                "without workers. To use them, move that code to a file."
            )
            workers = 0
        return self._loader(batches, planner, workers)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if not self.experiment.val:
            return []
        pictures = ValidationPictures(self.experiment.val, self.experiment.preprocessing)
        rank, ranks = rank_and_count()
        # On a CPU, they would be forked once the heap is full of activations, and hold a copy of it.
        workers = 0 if self._device.type == "cpu" else self._workers
        return self._loader(pictures, DistributedSampler(pictures, ranks, rank, shuffle=False), workers)

    @staticmethod
    def position(trainer: Trainer) -> tuple[int, int]:
        """The epoch that a run resumed from here would begin in, and how many of its batches are done."""
        loop: Any = trainer.fit_loop  # its counters are typed without their `processed`
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        if not batches.is_last_batch:
            return epochs.processed, batches.current.processed
        # Saved within its last batch, an epoch is not yet counted, though Lightning resumes after it.
        return epochs.processed + (batches.current.completed < batches.current.processed), 0

    def state_dict(self) -> dict[str, Any]:
        assert self.trainer is not None
        return {"seed": self.seed, "position": self.position(self.trainer)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self._start = state_dict["seed"], state_dict["position"]

    @property
    def _workers(self) -> int:
        return worker_count(self.spec.dataset.workers, self.trainer.num_devices if self.trainer else 1)

    @property
    def _device(self) -> torch.device:
        if self.trainer:
            return self.trainer.strategy.root_device
        return pick_device(self.spec.train.gpu_ids) if self.spec.train.num_gpus else torch.device("cpu")

    @property
    def _distills(self) -> bool:
        return self.spec.train.retention.mode == "distill" and bool(self.old_rows)

    def _lacking(self) -> list[int]:
        """The training pictures whose labels do not cover every old class."""
        return np.flatnonzero((self.experiment.train.coverage[:, self.old_rows] != Coverage.COMPLETE).any(1)).tolist()

    def _label(self, indices: Sequence[int]) -> ModelLabels:
        """The other pictures get no boxes, and have no say in the thresholds."""
        images = self.experiment.train
        paths = [images.path(index) for index in indices]
        asked = self._ask_old_model(paths, TEACHER_DETECTIONS, LOWEST_SCORE, "Labelling old classes")
        found = dict(zip(indices, asked, strict=True))
        detections = [found.get(index, NO_DETECTIONS) for index in range(len(images))]
        return make_model_labels(images, detections, self.old_rows, self._fixed_thresholds())

    def _fixed_thresholds(self) -> dict[int, float]:
        thresholds = self.spec.train.retention.thresholds
        return {require_row(self.experiment.classes, name): value for name, value in thresholds.items()}

    def _batches(self) -> TrainingBatches:
        experiment, is_branch = self.experiment, self.spec.train.retention.mode == "exact"
        rows = self.new_rows if is_branch else range(len(experiment.classes))
        classes = {row: experiment.classes[row] for row in rows}
        recipe = self.spec.dataset.augmentation
        return TrainingBatches(self.supervision, recipe, experiment.preprocessing, classes, self.plain_share)

    def _branch_supervision(self) -> Supervision:
        own = supervision.only_rows(self.experiment.train, self.new_rows)
        if not len(own.images.rows):
            names = ", ".join(self.experiment.classes[row] for row in self.new_rows)
            raise DinoExtendError(
                f"train.retention.mode exact trains only {names}, of which the training data has no boxes. "
                "Check the spelling in the data and in the checkpoint."
            )
        return own

    def _loader(self, dataset: Dataset, sampler: DistributedSampler, workers: int) -> DataLoader:
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=sampler,
            num_workers=workers,
            persistent_workers=workers > 0,  # after each fork, the parent copies every page that it writes to
            pin_memory=self.spec.dataset.pin_memory and self._device.type == "cuda",
            worker_init_fn=leave_signals_to_parent,
        )

    def _ask_old_model(self, paths: Sequence[Path], count: int, lowest_score: float, title: str) -> list[Detections]:
        """An unreadable picture gives no detections here. Training names it, and counts it."""
        checkpoint, dataset = self.experiment.checkpoint, self.spec.dataset
        if checkpoint is None or not paths:
            return [NO_DETECTIONS] * len(paths)
        model = old_detector(checkpoint, self.spec.model).to(self._device)
        options: dict[str, Any] = {"batch_size": dataset.batch_size, "workers": self._workers}

        def detect(share: Sequence[Path]) -> list[Detections]:
            results = predict_each(model, share, self.experiment.preprocessing, count=count, progress=title, **options)
            return [NO_DETECTIONS if isinstance(one, DinoExtendError) else one.above(lowest_score) for one in results]

        return map_across_ranks(detect, paths)
