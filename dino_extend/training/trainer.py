"""Sets up Lightning's Trainer from a spec."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor, TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.ops import backend_name
from dino_extend.spec import Spec
from dino_extend.training.hardware import choose_precision, device_arguments, precision_plugins
from dino_extend.training.saving import SafeCheckpointIO

DRY_RUN_BATCHES = 2
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def build_trainer(spec: Spec, folder: Path, callbacks: Sequence[Callback]) -> Trainer:
    train, devices = spec.train, device_arguments(spec.train)
    device = torch.device("cuda", devices["devices"][0]) if devices["accelerator"] == "cuda" else torch.device("cpu")
    precision = choose_precision(train.precision, device)
    notice(f"Training on {device} in {precision}; attention back end: {backend_name(device, _DTYPES[precision])}.")
    torch.backends.cudnn.deterministic = train.cudnn.deterministic
    watched = sys.stdout.isatty() or "ipykernel" in sys.modules  # in a log file, a bar is only noise
    callbacks = [*callbacks, *([TQDMProgressBar()] if watched else [])]
    limit = DRY_RUN_BATCHES if train.is_dry_run else None
    return Trainer(
        **devices,
        plugins=[SafeCheckpointIO(), *precision_plugins(precision, device)],
        logger=False if train.is_dry_run else _loggers(folder),
        callbacks=callbacks if train.is_dry_run else [*callbacks, LearningRateMonitor()],
        max_epochs=1 if train.is_dry_run else train.num_epochs,
        limit_train_batches=limit,
        limit_val_batches=limit if spec.dataset.val_data_sources else 0,
        check_val_every_n_epoch=1 if train.is_dry_run else train.validation_interval,
        accumulate_grad_batches=train.accumulate_grad_batches,
        benchmark=train.cudnn.benchmark,
        default_root_dir=folder,
        log_every_n_steps=10,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=watched,
        enable_model_summary=False,
    )


def _loggers(folder: Path) -> list[CSVLogger | TensorBoardLogger]:
    """Each start gets its own `logs/version_N`, so a resumed run overwrites nothing."""
    csv = CSVLogger(folder, name="logs")
    return [csv, TensorBoardLogger(folder, name="logs", version=csv.version, default_hp_metric=False)]


@contextmanager
def plain_lightning(spec: Spec) -> Iterator[None]:
    """Hides Lightning's advice on Trainer arguments, which users of a spec cannot set, and explains memory errors."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"pytorch_lightning\.|lightning_fabric\.")
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise DinoExtendError(
            f"Training ran out of memory. Lower dataset.batch_size (now {spec.dataset.batch_size}) and raise "
            "train.accumulate_grad_batches to match, set train.activation_checkpoint to true, or lower "
            "dataset.augmentation.scales and random_resize_max_size."
        ) from error
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
