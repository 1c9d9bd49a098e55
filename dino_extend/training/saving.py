"""When checkpoints are written."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.utilities import move_data_to_device

from dino_extend.checkpoint.reading import read_file
from dino_extend.checkpoint.store import file_contents, save_contents
from dino_extend.spec import TrainSpec
from dino_extend.training.identity import RUN_KEY
from dino_extend.training.module import DinoModule
from dino_extend.training.run_folder import RunFolder
from dino_extend.training.signals import StopRequest


class SafeCheckpointIO(CheckpointIO):
    """Writes atomically what a machine with no GPU can open, and reads without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_contents(move_data_to_device(checkpoint, "cpu"), path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return read_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Saver(Callback):
    """The latest checkpoint after every epoch and before a stop, numbered copies at intervals, and the best."""

    def __init__(self, folder: RunFolder, spec: TrainSpec, stop: StopRequest) -> None:
        self.folder, self.spec, self.stop = folder, spec, stop
        self._steps_seen = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._steps_seen = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        stepped, self._steps_seen = trainer.global_step > self._steps_seen, trainer.global_step
        # Gradients that are still accumulating would be lost, and an epoch's last batch is saved with its epoch.
        if not stepped or trainer.is_last_batch:
            return
        numbered, stopping = self._step_name(trainer), self.stop.is_pending(trainer)
        if numbered or stopping:
            self._save(trainer, numbered)
        if stopping:
            self.stop.honour(trainer)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.stop.is_pending(trainer):  # a scheduler's SIGKILL would not wait for a long validation
            pl_module.validation.discard_pass()
            raise StopIteration  # ends Lightning's validation loop, and with it the epoch

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule)
        if not (trainer.is_global_zero and module.comparison and module.is_validated):
            return
        score = module.comparison.selection_score
        if score > self.folder.best_score(module.run):
            contents = file_contents(module.to_checkpoint()) | {RUN_KEY: module.run | {"score": score}}
            save_contents(contents, self.folder.best)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._save(trainer, self._step_name(trainer) or self._epoch_name(trainer))

    def _step_name(self, trainer: Trainer) -> str | None:
        name = f"model_epoch_{trainer.current_epoch:03}_step_{trainer.global_step:05}.pth"
        return name if self._is_due("step", trainer.global_step) else None

    def _epoch_name(self, trainer: Trainer) -> str | None:
        name = f"model_epoch_{trainer.current_epoch:03}.pth"
        return name if self._is_due("epoch", trainer.current_epoch + 1) else None

    def _is_due(self, unit: str, count: int) -> bool:
        return self.spec.checkpoint_interval_unit == unit and count % self.spec.checkpoint_interval == 0

    def _save(self, trainer: Trainer, numbered: str | None) -> None:
        trainer.save_checkpoint(self.folder.latest, weights_only=False)
        if numbered and trainer.is_global_zero:
            self.folder.keep_numbered(numbered, self.spec.keep_checkpoints)
