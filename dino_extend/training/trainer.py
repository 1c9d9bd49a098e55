"""Sets up Lightning's Trainer from a spec."""

import errno
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, LearningRateMonitor, ProgressBar
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from dino_extend.core.devices import is_out_of_memory
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.memory import explained_worker_loss
from dino_extend.ops import backend_name
from dino_extend.spec import Spec, TrainSpec
from dino_extend.spec.target import TARGET_KEY, Target
from dino_extend.spec.user_code import instantiate
from dino_extend.training.early_stopping import EarlyStop
from dino_extend.training.hardware import (
    SyncedNorms,
    choose_precision,
    device_arguments,
    precision_plugins,
    process_count,
)
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochBar, EpochPhases
from dino_extend.training.run_folder import SafeCheckpointIO

DRY_RUN_BATCHES = 2
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

# Lightning is published under both names. The Trainer here is pytorch_lightning's, and knows only that one's classes.
THEIR_PACKAGE, OUR_PACKAGE = "lightning.pytorch.", "pytorch_lightning."
_BASE_CLASSES = {"train.loggers": Logger, "train.callbacks": Callback}


def build_trainer(module: DinoModule, folder: Path, callbacks: Sequence[Callback], *, saves: bool = True) -> Trainer:
    """Without `saves`, the checkpoint callbacks that the spec names are left out."""
    train, devices = module.spec.train, device_arguments(module.spec.train)
    device = torch.device("cuda", devices["devices"][0]) if devices["accelerator"] == "cuda" else torch.device("cpu")
    precision = choose_precision(train.precision, device)
    torch.backends.cudnn.deterministic = train.cudnn.deterministic
    loggers, all_callbacks = user_loggers(train), _all_callbacks(module, callbacks, saves)
    limit = DRY_RUN_BATCHES if train.is_dry_run else None
    syncing = [SyncedNorms()] if devices.get("sync_batchnorm") else []
    trainer = Trainer(
        **devices,
        strategy=_strategy(module),
        plugins=[SafeCheckpointIO(), *precision_plugins(precision, device), *syncing],
        logger=False if train.is_dry_run else [*_loggers(folder), *loggers],
        callbacks=[*module.own_callbacks, *all_callbacks],
        max_epochs=1 if train.is_dry_run else train.num_epochs,
        limit_train_batches=limit,
        limit_val_batches=limit if module.data.experiment.val else 0,
        check_val_every_n_epoch=1 if train.is_dry_run else train.validation_interval,
        accumulate_grad_batches=train.accumulate_grad_batches,
        benchmark=train.cudnn.benchmark,
        default_root_dir=folder,
        log_every_n_steps=10,
        num_sanity_val_steps=0,
        enable_checkpointing=_has(all_callbacks, Checkpoint),
        enable_progress_bar=_has(all_callbacks, ProgressBar),
        enable_model_summary=False,
    )
    device, count = trainer.strategy.root_device, trainer.world_size  # each rank checks its kernels on its own GPU
    place = f"{count} {device.type} processes" if count > 1 else device
    notice(f"Training on {place} in {precision}; attention back end: {backend_name(device, _DTYPES[precision])}.")
    return trainer


def _all_callbacks(module: DinoModule, ours: Sequence[Callback], saves: bool) -> list[Callback]:
    """Early stopping runs before the save. The spec's callbacks come last, and may replace our bar or LR monitor."""
    train = module.spec.train
    stoppers = [EarlyStop(module)] if train.early_stopping.patience else []
    theirs = [callback for callback in user_callbacks(train) if saves or not isinstance(callback, Checkpoint)]
    watched = sys.stdout.isatty() or "ipykernel" in sys.modules  # in a log file, a bar is only noise
    bars = [EpochBar()] if watched else []
    if train.is_dry_run:  # the spec's callbacks are checked but not run, as they might write files
        return [EpochPhases(), *bars, *ours]
    monitors = [] if _has(theirs, LearningRateMonitor) else [LearningRateMonitor()]
    return [EpochPhases(), *([] if _has(theirs, ProgressBar) else bars), *stoppers, *ours, *monitors, *theirs]


def _has(callbacks: Sequence[Callback], kind: type) -> bool:
    return any(isinstance(callback, kind) for callback in callbacks)


def _strategy(module: DinoModule) -> str:
    """DDP must be told if some weights get no gradient, such as a backbone's unused last stage."""
    may_skip = process_count(module.spec.train) > 1 and module.detector.may_skip_weights
    return "ddp_find_unused_parameters_true" if may_skip else "auto"


def _loggers(folder: Path) -> list[CSVLogger | TensorBoardLogger]:
    """Each start gets its own `logs/version_N`, so a resumed run overwrites nothing."""
    csv = CSVLogger(folder, name="logs")
    return [csv, TensorBoardLogger(folder, name="logs", version=csv.version, default_hp_metric=False)]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides Lightning's advice on Trainer arguments, which users of a spec cannot set."""
    names = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch")  # imported later, the last takes over
    loggers = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"pytorch_lightning\.|lightning_fabric\.")
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # fp16 skipped a first step
            warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of size 1
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)


@contextmanager
def handle_oom(spec: Spec) -> Iterator[None]:
    """Turns out-of-memory and full-disk errors into messages that say what to do."""
    try:
        with explained_worker_loss():
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"Training ran out of memory. Lower dataset.batch_size (now {spec.dataset.batch_size}) and raise "
            "train.accumulate_grad_batches to match, set train.activation_checkpoint to true, or lower "
            "dataset.augmentation.scales and random_resize_max_size."
        ) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DinoExtendError(
            f"Cannot write in {spec.task_dir('train')}: {error.strerror}. The last checkpoint is unchanged. "
            "Free some space, and the same command resumes from it."
        ) from error


def user_loggers(train: TrainSpec) -> list[Logger]:
    return _build(train.loggers, "train.loggers")


def user_callbacks(train: TrainSpec) -> list[Callback]:
    return _build(train.callbacks, "train.callbacks")


@contextmanager
def explained_extensions(train: TrainSpec) -> Iterator[None]:
    """Reports Lightning's error about a user's callback or logger, such as a monitor that is never logged."""
    try:
        yield
    except MisconfigurationException as error:
        if not (train.loggers or train.callbacks):
            raise
        raise DinoExtendError(f"Lightning refuses an entry of train.callbacks or train.loggers: {error}") from error


def _build(entries: Sequence[Target], key: str) -> list[Any]:
    built = []
    for index, entry in enumerate(entries):
        made = instantiate(Target.model_construct(_in_our_package(entry.root)), f"{key}.{index}")
        if not isinstance(made, _BASE_CLASSES[key]):
            raise DinoExtendError(
                f"{key}.{index}: {entry.target} gives a {type(made).__name__}, which is not a "
                f"{_BASE_CLASSES[key].__name__} of pytorch_lightning. {_advice(made)}"
            )
        built.append(made)
    return built


def _in_our_package(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    entry = {name: _in_our_package(item) for name, item in value.items()}
    if entry.get(TARGET_KEY, "").startswith(THEIR_PACKAGE):
        entry[TARGET_KEY] = entry[TARGET_KEY].replace(THEIR_PACKAGE, OUR_PACKAGE, 1)
    return entry


def _advice(made: object) -> str:
    if right_key := next((key for key, kind in _BASE_CLASSES.items() if isinstance(made, kind)), None):
        return f"Move it to {right_key}."
    if any(parent.__module__.startswith(THEIR_PACKAGE) for parent in type(made).__mro__):
        return "It is built on lightning.pytorch: import its base class from pytorch_lightning instead."
    return "Name a subclass of that, or a function that returns one."
