"""The Lightning data module."""

import secrets
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from dino_extend.core.batch import Batch
from dino_extend.core.detections import Detections
from dino_extend.core.devices import gather, rank_and_count
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.dataset import (
    BatchPlan,
    BatchPlanner,
    BlankBatches,
    Supervision,
    TrainingBatches,
    ValidationImages,
)
from dino_extend.data.identity import DataIdentity, file_digest, is_mostly_among
from dino_extend.data.image_set import ImageSet
from dino_extend.data.transforms import KEY
from dino_extend.data.user_dataset import LabelNames, UserDataset, label_names, write_source
from dino_extend.lightning_bases import LightningDataModule
from dino_extend.prepare.evidence import training_device
from dino_extend.prepare.input_size import is_unknown
from dino_extend.prepare.plan import Plan, make_plan
from dino_extend.retention.disk_cache import Cache, cache_folder, open_cache
from dino_extend.retention.strategy import Retention, TrainingTargets
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.migration import pin
from dino_extend.spec.overrides import path_override
from dino_extend.spec.values import value_of
from dino_extend.training.hardware import choose_precision
from dino_extend.training.loading import leave_signals_to_parent, worker_count

AUGMENTED_VIEWS = 4


class DinoDataModule(LightningDataModule):
    """The data of a spec, checked as `validate` checks it with the teacher's pseudo-labels added.

    Args:
        spec: A spec file, a mapping, or the result of `load_spec`.
        overrides: `key=value` strings, as on the command line.
        train_dataset: In place of `dataset.train_data_sources`. It gives `(image, {"boxes", "labels"})`, without
            augmentation, and is copied to the cache folder.
        val_dataset: Likewise, in place of `dataset.val_data_sources`.
        classes: The name of each of their labels: a list from label 0, or a mapping.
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
        train_dataset: Dataset | None = None,
        val_dataset: Dataset | None = None,
        classes: LabelNames | None = None,
        cache: Cache | None = None,
        pinned: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._given = _load_with_datasets(spec, overrides, {"train": train_dataset, "val": val_dataset}, classes)
        self.cache = cache or (Cache(None) if self._given.train.is_dry_run else open_cache(self._given))
        self.seed = self._given.train.seed if self._given.train.seed >= 0 else secrets.randbits(31)
        self._start = (0, 0)  # the epoch, and the batches of it that are done
        self._take(make_plan(self._given, pinned or {}, self.cache))

    def _take(self, plan: Plan) -> None:
        self.plan, self.spec, self.experiment = plan, plan.spec, plan.experiment
        notice(str(plan))
        self._baseline: list[Detections] | None = None
        self._targets: TrainingTargets | None = None
        self._identities: tuple[DataIdentity, DataIdentity | None] | None = None

    @property
    def has_earlier_images(self) -> bool:
        """Whether each add-on that trains on finds most of the images that it learnt from among these."""
        return is_mostly_among(self.experiment.learnt_digests, self.identities[0].files.values())

    def with_only(self, indices: np.ndarray) -> "DinoDataModule":
        """For one fold: with only these training images, under the same plan."""
        fold, images, replay = copy(self), self.experiment.train.select(indices), self.experiment.replay[indices]
        retention = replace(self.retention, images=images, is_replay=replay)
        fold.experiment = replace(self.experiment, train=images, replay=replay, retention=retention, val=None)
        fold._targets, fold._start = None, (0, 0)
        return fold

    def follow(self, stored: Mapping[str, Any]) -> bool:
        """Take the plan of a stored run with these values, if it differs. True if it does."""
        if not stored or pin(self._given, stored, "train") == self.spec:
            return False
        self._take(make_plan(self._given, stored, self.cache))
        return True

    @property
    def retention(self) -> Retention:
        return self.experiment.retention

    @property
    def teacher(self) -> Teacher:
        start, size, device = self.experiment.checkpoint, self.experiment.preprocessing, self._device
        precision, is_frozen = (
            choose_precision(self.spec.train.precision, device),
            not self.retention.trains_old_weights,
        )
        return Teacher(start, self.spec, size, device, self.cache, self._workers, precision, keeps_outputs=is_frozen)

    @property
    def identities(self) -> tuple[DataIdentity, DataIdentity | None]:
        """Of the training and the validation data. Read once, so a file that goes bad later changes neither."""
        if self._identities is None:
            experiment = self.experiment
            val, former_val = experiment.val, experiment.former_val
            validation = DataIdentity.of(val, former_val) if val and former_val else None
            self._identities = DataIdentity.of(experiment.train, experiment.former_train), validation
        return self._identities

    @cached_property
    def backbone_digest(self) -> str | None:
        """Of the file in model.pretrained_backbone_path."""
        path = self.spec.model.pretrained_backbone_path
        return file_digest(path) if path else None

    @property
    def size_is_guess(self) -> bool:
        """Whether it is TAO's default for want of any other."""
        return is_unknown(self.experiment.checkpoint, self._given) and self.experiment.preprocessing == Preprocessing()

    def setup(self, stage: str) -> None:
        if self.trainer:  # with train.seed -1, each rank has drawn its own
            self.seed = self.trainer.strategy.broadcast(self.seed)
            self._check_ranks_agree()
        # The ranks share the teacher's work, so all must ask for it at the same point.
        self.detect_baseline()
        if stage == "fit":
            self.make_targets()

    def detect_baseline(self) -> list[Detections]:
        """The first call may run the teacher over the validation images."""
        if self._baseline is None:
            paths = self.experiment.val.paths() if self.experiment.val else []
            self._baseline = self.detect_before(paths)
        return self._baseline

    def detect_before(self, paths: Sequence[Path]) -> list[Detections]:
        """With the starting model as it was published."""
        teacher = replace(self.teacher, preprocessing=self.experiment.baseline_preprocessing)
        count, min_score = self.spec.model.num_select, self.spec.train.conf_threshold
        return teacher.detect(paths, count, min_score, "Measuring the starting model")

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
        sizes, repeats = supervision.images.sizes, self.spec.train.repeats
        planner = BatchPlanner(sizes, self.spec.dataset.batch_size, self.seed, ranks, rank, repeats)
        planner.start_at(*self._start)
        if not self.retention.steps_need_pixels:
            return self._loader(BlankBatches(supervision), planner, 0)
        batches, workers = self._batches(supervision), self._workers
        if workers and not batches.transforms.can_run_in_workers:
            notice(
                f"{KEY} names code in this session, which loader workers cannot reach here, so images are loaded "
                "without workers. To use them, move that code to a file."
            )
            workers = 0
        return self._loader(batches, planner, workers)

    def views(self) -> TrainingBatches:
        """The fixed views that an accurate add-on learns from. They have the model's own size."""
        recipe, size = self.spec.dataset.augmentation, self.experiment.preprocessing
        count = self.spec.train.retention.cached_views or (AUGMENTED_VIEWS if recipe.transforms else 1)
        recipe = recipe.model_copy(update={"built_in": False})  # it mirrors and jitters its boxes itself
        return TrainingBatches(self.make_supervision(), recipe, size, self.experiment.classes, 0.0, count)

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

    def _check_ranks_agree(self) -> None:
        """Each decided alone, and the teacher on a GPU is not repeatable."""
        first, *others = gather({rank_and_count()[0]: self.plan.values})
        if differing := sorted({key for other in others for key in first | other if first.get(key) != other.get(key)}):
            raise DinoExtendError(f"The processes chose differently for {', '.join(differing)}. Set that in the spec.")

    @property
    def _workers(self) -> int:
        return worker_count(self.spec.dataset.workers, self.trainer.num_devices if self.trainer else 1)

    @property
    def _device(self) -> torch.device:
        if self.trainer:
            return self.trainer.strategy.root_device
        return training_device(self.spec.train)

    def _batches(self, supervision: Supervision) -> TrainingBatches:
        recipe, size, served = (
            self.spec.dataset.augmentation,
            self.experiment.training_size,
            self.experiment.preprocessing,
        )
        plain_share, views = value_of(self.spec, "dataset.augmentation.plain_share"), self.retention.fixed_views
        model_size = None if served == size else served
        return TrainingBatches(supervision, recipe, size, self.experiment.classes, plain_share, views, model_size)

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


def _load_with_datasets(
    source: SpecSource, overrides: Sequence[str], by_role: Mapping[str, Dataset | None], classes: LabelNames | None
) -> Spec:
    """Each Dataset is stored, and becomes the one source of its role."""
    datasets = {role: dataset for role, dataset in by_role.items() if dataset is not None}
    if bool(datasets) != (classes is not None):
        raise DinoExtendError(
            "classes names the labels of train_dataset and val_dataset, so give it with them, and only then: "
            'classes=["background", "Person"], or {1: "Person"}.'
        )
    if classes is None:
        return load_spec(source, overrides, task="train")
    # The spec decides where the files go, so it is loaded first, with stand-ins that its overrides can add to.
    stand_ins = [f"dataset.{role}_data_sources=[{{image_dir: .}}]" for role in datasets]
    spec = load_spec(source, [*stand_ins, *([overrides] if isinstance(overrides, str) else overrides)], task="train")
    names, folder, paths = label_names(classes), cache_folder(spec) / "datasets", []
    for role, dataset in datasets.items():
        annotations = write_source(UserDataset(dataset, names, f"{role}_dataset"), folder)
        key = f"dataset.{role}_data_sources.0"
        paths += [path_override(f"{key}.image_dir", folder), path_override(f"{key}.json_file", annotations)]
    return load_spec(spec, paths, task="train")
