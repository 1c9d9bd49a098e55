"""When checkpoints are written."""

import signal
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import CheckpointIO

from dino_extend.checkpoint.reading import read_file
from dino_extend.checkpoint.store import save_checkpoint, save_contents
from dino_extend.messages import notice
from dino_extend.spec import TrainSpec
from dino_extend.training.module import DinoModule
from dino_extend.training.run_folder import RunFolder
from dino_extend.training.signals import StopRequest


class SafeCheckpointIO(CheckpointIO):
    """Writes atomically, and reads without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_contents(checkpoint, path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return read_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Saver(Callback):
    """The latest checkpoint after every epoch and before a stop, numbered copies at intervals, and the best."""

    def __init__(self, folder: RunFolder, spec: TrainSpec, stop: StopRequest) -> None:
        self.folder, self.spec, self.stop = folder, spec, stop
        self.best_score: float | None = None
        self._steps_seen = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._steps_seen = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Gradients that are still accumulating would be lost, and an epoch's last batch is saved with its epoch.
        if trainer.global_step == self._steps_seen:
            return
        self._steps_seen = trainer.global_step
        if self._is_due("step", trainer.global_step):
            self._save(trainer, f"model_epoch_{trainer.current_epoch:03}_step_{trainer.global_step:05}.pth")
        if not trainer.is_last_batch and self._must_stop(trainer):
            self._save(trainer)
            self._stop_now()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule)
        if module.comparison and (self.best_score is None or module.comparison.selection_score > self.best_score):
            self.best_score = module.comparison.selection_score
            if trainer.is_global_zero:
                save_checkpoint(module.to_checkpoint(), self.folder.best)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        due = self._is_due("epoch", trainer.current_epoch + 1)
        self._save(trainer, f"model_epoch_{trainer.current_epoch:03}.pth" if due else None)
        if self._must_stop(trainer):
            self._stop_now()

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_score"] if self.folder.best.exists() else None

    def _is_due(self, unit: str, count: int) -> bool:
        return self.spec.checkpoint_interval_unit == unit and count % self.spec.checkpoint_interval == 0

    def _save(self, trainer: Trainer, numbered: str | None = None) -> None:
        trainer.save_checkpoint(self.folder.latest, weights_only=False)
        if numbered and trainer.is_global_zero:
            self.folder.keep_numbered(numbered, self.spec.keep_checkpoints)

    def _must_stop(self, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(bool(self.stop.signal_number), all=False)

    def _stop_now(self) -> None:
        notice(f"Saved {self.folder.latest}. The same command resumes from it.")
        raise SystemExit(128 + (self.stop.signal_number or signal.SIGTERM))
