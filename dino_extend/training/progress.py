"""Reports progress: a bar or lines for people, and TAO's status file for programs."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar

from dino_extend.core.display import logger
from dino_extend.core.files import StatusLog
from dino_extend.core.progress import Phase, during
from dino_extend.evaluation.metrics import points
from dino_extend.training.module import DinoModule

CLASSES_PER_LINE = 8


class EpochBar(TQDMProgressBar):
    """Counts epochs from 1, and clears itself before the epoch's summary line."""

    def on_train_start(self, *args: Any) -> None:
        super().on_train_start(*args)
        self.train_progress_bar.leave = False
        self.on_train_epoch_start(*args)  # Lightning leaves this out when it resumes within an epoch

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1} of {trainer.max_epochs}", False)
        self.train_progress_bar.reset(self.total_train_batches)

    def init_validation_tqdm(self) -> Any:
        bar = super().init_validation_tqdm()
        bar.disable = bar.disable or "ipykernel" in sys.modules  # a cell cannot move the cursor to a second bar
        return bar

    def on_train_epoch_end(self, *_: Any) -> None:
        self.train_progress_bar.clear()

    def on_exception(self, *_: Any) -> None:
        if self._train_progress_bar is not None:
            self.train_progress_bar.close()

    def get_metrics(self, *_: Any) -> dict[str, Any]:
        return {}  # they would be the last epoch's, whose line is just above


class EpochPhases(Callback):
    """Tells the progress lines which epoch is training or being validated, and how far it is."""

    def __init__(self) -> None:
        self._phase: Phase | None = None
        self._open = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, index: int) -> None:
        title = f"Training epoch {trainer.current_epoch + 1} of {trainer.max_epochs}, batches"
        self._count(trainer, title, index, trainer.num_training_batches)

    def on_validation_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, index: int, *__: Any) -> None:
        self._count(trainer, "Validating", index, trainer.num_val_batches[0])

    def on_train_batch_end(self, *_: Any) -> None:
        assert self._phase is not None
        self._phase.done += 1

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.on_train_batch_end()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._open.close()
        self._phase = None

    on_exception = teardown

    def _count(self, trainer: Trainer, title: str, done: int, total: float) -> None:
        if self._phase is None or self._phase.title != title:
            self._open.close()
            self._phase = Phase(title, int(total), done, skipped=done, has_bar=bool(trainer.progress_bar_callback))
            self._open.enter_context(during(self._phase))


class EpochReporter(Callback):
    def __init__(self, status: StatusLog) -> None:
        self.status = status
        self._started = time.monotonic()

    def on_train_start(self, *_: Any) -> None:
        self._started = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule) and trainer.max_epochs is not None
        started, self._started = self._started, time.monotonic()
        epoch, taken = trainer.current_epoch + 1, timedelta(seconds=round(self._started - started))
        names = ("train_loss", "val_mAP", "val_mAP50") if module.is_validated else ("train_loss",)
        kpi = {name: float(trainer.callback_metrics[name]) for name in names if name in trainer.callback_metrics}
        eta = taken * (trainer.max_epochs - epoch)
        self.status.write(epoch=epoch, max_epoch=trainer.max_epochs, time_per_epoch=str(taken), eta=str(eta), kpi=kpi)

        parts = [f"loss {kpi['train_loss']:.2f}"] if "train_loss" in kpi else []
        if module.is_validated and module.comparison:
            changes = [*module.comparison.new, *module.comparison.old]
            measured = [change for change in changes if change.after.ap is not None]
            if shown := measured[:CLASSES_PER_LINE]:
                parts.append("AP: " + ", ".join(f"{change.name} {points(change.after.ap)}" for change in shown))
            if len(measured) > len(shown):
                parts.append(f"mAP of all {len(measured):,}: {points(kpi.get('val_mAP'))}")
        logger.info("Epoch %d of %d (%s)  %s", epoch, trainer.max_epochs, taken, "  ".join(parts))
