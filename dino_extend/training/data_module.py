"""The Lightning data module."""

import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from lightning_fabric.utilities.data import suggested_max_num_workers
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from dino_extend.core.batch import Batch
from dino_extend.core.detections import Detections
from dino_extend.core.devices import gather, pick_device, rank_and_count
from dino_extend.core.display import logger, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import BatchPlan, BatchPlanner, Supervision, TrainingBatches, ValidationImages
from dino_extend.data.image_set import ImageSet
from dino_extend.data.transforms import KEY
from dino_extend.prepare import prepare_training
from dino_extend.prepare.stored_size import stored_size
from dino_extend.retention.cache import Cache, cache_folder
from dino_extend.retention.strategy import Retention, TrainingTargets
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.migration import left_open, pin
from dino_extend.spec.values import value_of

ALWAYS_TOLERATED = 10
TOLERATED_SHARE = 0.01


class DinoDataModule(LightningDataModule):
    """The data of a spec, checked as `validate` checks it with the teacher's pseudo-labels added.

    Args:
        spec: A spec file, a mapping, or the result of `load_spec`.
        overrides: `key=value` strings, as on the command line.
        cache: In place of the spec's own, to share one with other runs.
        pinned: A stored run's values, by key, for what the spec leaves open.

    Raises:
        DinoExtendError: With every problem that validation found.
    """

    def __init__(
        self,
        spec: SpecSource,
        overrides: Sequence[str] = (),
        *,
        cache: Cache | None = None,
        pinned: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._given = load_spec(spec, overrides, task="train")
        self.cache = cache or Cache(None if self._given.train.is_dry_run else cache_folder(self._given))
        self.seed = self._given.train.seed if self._given.train.seed >= 0 else secrets.randbits(31)
        self._start = (0, 0)  # the epoch, and the batches of it that are done
        self._prepare(pinned or {})

    def _prepare(self, pinned: Mapping[str, Any]) -> None:
        self.pinned = left_open(self._given, pinned)  # with what `auto` decides; a resumed run keeps these values
        self.spec = pin(self._given, self.pinned, "train")
        self.experiment = prepare_training(self.spec)
        logger.info("%s", self.experiment.report.without_errors())
        self.experiment.report.raise_on_errors()
        self._baseline: list[Detections] | None = None
        self._targets: TrainingTargets | None = None
        while decided := self.retention.decide(self.teacher):
            self.pinned |= decided
            self.spec = pin(self.spec, decided, "train")
            self.experiment = replace(self.experiment, retention=self.retention.under(self.spec))

    def pin(self, values: Mapping[str, Any]) -> bool:
        """Take on a stored run's values. True if that changes the spec."""
        if pin(self._given, {**self.pinned, **values}, "train") == self.spec:
            self.pinned |= left_open(self._given, values)
            return False
        self._prepare(values)
        return True

    @property
    def retention(self) -> Retention:
        return self.experiment.retention

    @property
    def teacher(self) -> Teacher:
        experiment = self.experiment
        return Teacher(
            experiment.checkpoint, self.spec, experiment.preprocessing, self._device, self.cache, self._workers
        )

    @property
    def baseline_preprocessing(self) -> Preprocessing:
        """The starting model's own, if it stores one, so that a loss from another input size shows as a loss."""
        checkpoint = self.experiment.checkpoint
        return (checkpoint and stored_size(checkpoint)) or self.experiment.preprocessing

    def setup(self, stage: str) -> None:
        if self.trainer:  # with train.seed -1, each rank has drawn its own
            self.seed = self.trainer.strategy.broadcast(self.seed)
        # The ranks share the teacher's work, so all must ask for it at the same point.
        self.detect_baseline()
        if stage == "fit":
            self.make_targets()

    def detect_baseline(self) -> list[Detections]:
        """The first call may run the teacher over the validation images."""
        if self._baseline is None:
            paths = self.experiment.val.paths() if self.experiment.val else []
            count, min_score = self.spec.model.num_select, self.spec.train.conf_threshold
            teacher = replace(self.teacher, preprocessing=self.baseline_preprocessing)
            self._baseline = teacher.detect(paths, count, min_score, "Measuring the starting model")
        return self._baseline

    def make_targets(self) -> TrainingTargets:
        """The first call may run the teacher over the training images."""
        if self._targets is None:
            self._targets = self.retention.targets(self.teacher)
        return self._targets

    def make_supervision(self) -> Supervision:
        return self.make_targets().supervision

    def first_batches(self, count: int) -> list[Batch]:
        """The batches with a run's first `count` samples, without running the teacher over all the images."""
        images = self.experiment.train
        shown = {*islice((index for plan in self._first_plans(images, count) for index in plan.indices), count)}
        supervision = self.retention.preview_targets(self.teacher, shown, self.seed).supervision
        dataset, batches = self._batches(supervision), []
        for plan in self._first_plans(supervision.images, count):
            if isinstance(batch := dataset[plan], DinoExtendError):
                raise batch
            batches.append(batch)
        return batches

    def train_dataloader(self) -> DataLoader:
        supervision, (rank, ranks) = self.make_supervision(), rank_and_count()
        planner = BatchPlanner(supervision.images.sizes, self.spec.dataset.batch_size, self.seed, ranks, rank)
        planner.start_at(*self._start)
        batches, workers = self._batches(supervision), self._workers
        if workers and not batches.transforms.can_run_in_workers:
            notice(
                f"{KEY} names code in this session, which loader workers cannot reach here, so images are loaded "
                "without workers. To use them, move that code to a file."
            )
            workers = 0
        return self._loader(batches, planner, workers)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if not self.experiment.val:
            return []
        images = ValidationImages(self.experiment.val, self.experiment.preprocessing)
        rank, ranks = rank_and_count()
        # On a CPU, workers would be forked once the heap is full of activations, and hold a copy of it.
        workers = 0 if self._device.type == "cpu" else self._workers
        return self._loader(images, DistributedSampler(images, ranks, rank, shuffle=False), workers)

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

    def _batches(self, supervision: Supervision) -> TrainingBatches:
        recipe, preprocessing = self.spec.dataset.augmentation, self.experiment.preprocessing
        plain_share = value_of(self.spec, "dataset.augmentation.plain_share")
        classes, views = self.retention.trained_classes, self.retention.fixed_views
        return TrainingBatches(supervision, recipe, preprocessing, classes, plain_share, views)

    def _first_plans(self, images: ImageSet, count: int) -> list[BatchPlan]:
        """Continues into later epochs if the first has too few images."""
        planner = BatchPlanner(images.sizes, self.spec.dataset.batch_size, self.seed)
        plans: list[BatchPlan] = []
        while True:
            for plan in planner:
                plans.append(plan)
                if (count := count - len(plan.indices)) <= 0:
                    return plans
            planner.set_epoch(planner.epoch + 1)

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


def worker_count(asked: int, local_ranks: int) -> int:
    """TAO's default of 8 would only slow a machine with fewer cores."""
    return min(asked, suggested_max_num_workers(local_ranks))


def leave_signals_to_parent(_worker: int) -> None:
    """Terminals and job schedulers signal the workers too, but they must last until the parent has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # only this tells who sent a signal; macOS and Windows lack it
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_parent_asks, daemon=True).start()


def _exit_when_parent_asks() -> None:
    """At its own exit the parent sends SIGTERM and waits, so the signal cannot simply be ignored."""
    parent = multiprocessing.parent_process()
    while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)


class UnreadableImages:
    """Skips a few unreadable images, so that one bad file does not end a long run, and raises if there are many."""

    def __init__(self, images: int) -> None:
        self.limit = max(ALWAYS_TOLERATED, int(TOLERATED_SHARE * images))
        self.reasons: dict[str, str] = {}  # by path

    def count(self, reasons: Mapping[str, str]) -> None:
        for path in sorted(reasons.keys() - self.reasons.keys()):
            self.reasons[path] = reasons[path]
            if len(self.reasons) > self.limit:
                raise DinoExtendError(
                    f"More than {self.limit} images cannot be read, so training has stopped. Once they are "
                    f"repaired, the same command resumes it. The latest: {reasons[path]}"
                )
            warn(f"Skipping unreadable image {len(self.reasons)} of at most {self.limit}. {reasons[path]}")

    def count_other_ranks(self) -> None:
        """Only the first rank prints, so it must learn what the others skipped."""
        for reasons in gather({rank_and_count()[0]: dict(self.reasons)}):
            self.count(reasons)
