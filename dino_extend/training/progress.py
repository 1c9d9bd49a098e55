"""Reports each epoch, in a line for people and in TAO's status file."""

import time
from datetime import timedelta

from pytorch_lightning import Callback, LightningModule, Trainer

from dino_extend.evaluation.metrics import points
from dino_extend.messages import logger
from dino_extend.results import StatusLog
from dino_extend.training.module import DinoModule

CLASSES_IN_A_LINE = 8


class EpochReporter(Callback):
    def __init__(self, status: StatusLog) -> None:
        self.status = status
        self._started = time.monotonic()
        self._validated = False

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._validated = True

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule) and trainer.max_epochs is not None
        epoch, taken = trainer.current_epoch + 1, timedelta(seconds=round(time.monotonic() - self._started))
        names = ("train_loss", "val_mAP", "val_mAP50") if self._validated else ("train_loss",)
        kpi = {name: float(trainer.callback_metrics[name]) for name in names if name in trainer.callback_metrics}
        eta = taken * (trainer.max_epochs - epoch)
        self.status.write(epoch=epoch, max_epoch=trainer.max_epochs, time_per_epoch=str(taken), eta=str(eta), kpi=kpi)

        parts = [f"loss {kpi['train_loss']:.2f}"] if "train_loss" in kpi else []
        if self._validated and module.comparison:
            shown = [*module.comparison.new, *module.comparison.old][:CLASSES_IN_A_LINE]
            parts.append("AP: " + ", ".join(f"{change.name} {points(change.after.ap)}" for change in shown))
        logger.info("Epoch %d of %d (%s)  %s", epoch, trainer.max_epochs, taken, "  ".join(parts))
        self._validated = False
