"""The files of one training run, and whether a folder's run may be resumed."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.utilities import move_data_to_device

from dino_extend.checkpoint.files import read_file
from dino_extend.checkpoint.metadata import METADATA_KEY, Metadata
from dino_extend.checkpoint.store import Checkpoint, file_contents, save_contents
from dino_extend.core.batch import Batch
from dino_extend.core.display import is_main_process, notice, warn
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write, printable, write_text
from dino_extend.spec import Spec, TrainSpec
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.early_stopping import stays_stopped
from dino_extend.training.identity import (
    RUN_KEY,
    Run,
    changed_settings,
    differences,
    has_other_data,
    is_same_validation,
    stored_run,
)
from dino_extend.training.module import DinoModule
from dino_extend.training.signals import StopRequest

SPEC_FILE, PLAN_FILE, LABELS_FILE, MODEL_FOLDER = "experiment.yaml", "plan.json", "model_labels.json", "model"
_UNREADABLE = "unreadable_images"
_RESULTS = ("report.html", "report.json", PLAN_FILE, LABELS_FILE, MODEL_FOLDER, _UNREADABLE)
_ELSEWHERE = "Choose another folder with results_dir=NAME, or move this one away."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def latest(self) -> Path:
        return self.path / "dino_model_latest.pth"

    @property
    def best(self) -> Path:
        return self.path / "dino_model_best.pth"

    @property
    def final(self) -> Path:
        return self.path / "dino_model_final.pth"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The first rank holds the lock for all, and the system frees it if that is killed."""
        with ExitStack() as locks:
            try:
                if is_main_process():
                    self.path.mkdir(parents=True, exist_ok=True)
                    locks.enter_context(FileLock(self.path / "run.lock", timeout=0))
            except Timeout:
                raise DinoExtendError(
                    f"Another run is training in {self.path}. Wait for it to end, "
                    "or choose another folder with results_dir=NAME."
                ) from None
            except (OSError, NotImplementedError):
                pass  # some file systems have no locks, and a read-only one is reported at the first write
            yield

    def checkpoints(self) -> list[Path]:
        """The newest first."""
        return [path for path in (self.latest, *self._numbered()[::-1], self.final, self.best) if path.exists()]

    def resume_point(self, run: Run, spec: Spec) -> Path | None:
        """The checkpoint to resume from, if any. Raises rather than mix two experiments in one folder."""
        if self.final.exists() and "fingerprint" not in _run_in(self.final):
            raise DinoExtendError(f"{self.final} was not written by `train`, which would replace it. Rename it.")
        path, stored = self._own_state(run)
        asked = spec.train.resume_training_checkpoint_path
        # A rerun must not go back to the file that its run began from.
        if asked and not (path and stored["resumed_from"] == str(asked)):
            path, stored = asked, _asked_state(asked, run)
        if path:
            _check_continuation(path, stored, run, spec)
        elif self.final.exists():
            raise DinoExtendError(
                f"{self.final} is the result of a finished run whose training state has been deleted, so training "
                f"would start again and replace it. {_ELSEWHERE}"
            )
        return path

    def pinned_values(self, spec: Spec) -> dict[str, Any]:
        """Those of the run that `spec` would resume, if there is one."""
        candidates = [*self.checkpoints(), spec.train.resume_training_checkpoint_path]
        return next((_run_in(path).get("pinned", {}) for path in candidates if path), {})

    def holds_earlier_data(self, run: Run) -> bool:
        """Whether its run is this one from before the training data changed."""
        stored = next(map(_run_in, self.checkpoints()), {})
        return bool(stored) and has_other_data(stored, run, _unreadable_in(self.path))

    def archive_earlier(self) -> None:
        """Move a run's files into a folder of their own. Those that show whose run it is go last."""
        folder = next(path for number in count(1) if not (path := self.path / f"earlier_{number}").exists())
        folder.mkdir()
        others = [*self.path.glob("*.safetensors"), *(self.path / name for name in _RESULTS)]
        for path in filter(Path.exists, [*others, *self.checkpoints()[::-1]]):
            path.rename(folder / path.name)
        if (spec := self.path / SPEC_FILE).exists():  # a copy, as it may be the spec in use
            shutil.copy(spec, folder)
        notice(f"The training data has changed, so a new run starts. The earlier one is now in {folder}.")

    def best_score(self, run: Run) -> float:
        """Stored in the best checkpoint, so the two always match. Scores on other validation data are ignored."""
        stored = _run_in(self.best) if self.best.exists() else {}
        return stored.get("score", -math.inf) if is_same_validation(stored.get("validation"), run) else -math.inf

    def keep_numbered(self, name: str, limit: int) -> None:
        """Copy the latest checkpoint under `name`, and remove the oldest copies beyond `limit`."""
        if limit:
            with self.latest.open("rb") as source, atomic_write(self.path / name) as copy:
                shutil.copyfileobj(source, copy)
        for stale in self._numbered()[::-1][limit:]:
            stale.unlink()

    def store_validation(self, metadata: Metadata, step: int) -> None:
        """Its thresholds and calibration, in the files that were saved at this step before it was validated."""
        for path in filter(Path.exists, [self.latest, *self._numbered()[-1:]]):
            if _run_in(path).get("awaits_validation") and _contents(path)["global_step"] == step:
                saved: Any = read_file(path)
                saved[METADATA_KEY], saved[RUN_KEY]["awaits_validation"] = metadata.to_stored(), False
                self.final.unlink(missing_ok=True)  # it lacks them too
                save_contents(saved, path)

    def save_final(self, trained: Checkpoint, run: Run) -> None:
        """Unless the file holds these weights already, as after a rerun that had nothing left to train."""
        stored = _contents(self.final) if self.final.exists() else {}
        is_same = stored_run(stored).get("fingerprint") == trained.fingerprint
        if not (is_same and stored[METADATA_KEY] == trained.metadata.to_stored()):
            save_contents(file_contents(trained) | {RUN_KEY: run | {"fingerprint": trained.fingerprint}}, self.final)

    def record_unreadable(self, digest: str, reason: str) -> None:
        """An image that training skipped may be repaired without making the run another experiment."""
        if not (path := self.path / _UNREADABLE / f"{digest}.txt").exists():
            with suppress(DinoExtendError):  # a full disk is for the next save to report
                write_text(path, f"{printable(reason)}\n")

    def _numbered(self) -> list[Path]:
        return sorted(self.path.glob("model_epoch_*.pth"), key=lambda path: (path.stat().st_mtime_ns, path.name))

    def _own_state(self, run: Run) -> tuple[Path | None, Run]:
        path = next(iter(self.checkpoints()), None)
        if path is None:
            return None, {}
        stored = _run_in(path)
        if difference := _difference(stored, run, path.parent):
            raise DinoExtendError(f"{self.path} holds another experiment: {path.name} {difference}. {_ELSEWHERE}")
        # The final and the best have no training state. A run killed just after its first validation leaves the best.
        return (path if "epochs_done" in stored else None), stored


def data_to_look_at(spec: Spec) -> DinoDataModule:
    """As training has it, or would have it."""
    return DinoDataModule(spec, pinned=RunFolder(spec.task_dir("train")).pinned_values(spec))


def _asked_state(path: Path, run: Run) -> Run:
    stored = _run_in(path)
    has_state = "epochs_done" in stored
    if difference := _difference(stored, run, path.parent) if has_state else "holds no training state to resume":
        raise DinoExtendError(
            f"train.resume_training_checkpoint_path is {path}, which {difference}. "
            "To start a new run from its weights, give it as train.pretrained_model_path instead."
        )
    return stored


def _check_continuation(path: Path, stored: Run, run: Run, spec: Spec) -> None:
    done, num_epochs = stored["epochs_done"], spec.train.num_epochs
    changes = "; ".join(changed_settings(stored, spec))
    if done > num_epochs:
        raise DinoExtendError(
            f"{path} has trained for {done:g} epochs, but train.num_epochs is {num_epochs}. Raise that to go on. "
            "For a shorter run, choose another folder with results_dir=NAME."
        )
    if changes and (done == num_epochs or stays_stopped(_contents(path), run, spec.train.early_stopping)):
        raise DinoExtendError(f"{path} is the finished run of another experiment: {changes}. {_ELSEWHERE}")
    if changes:
        warn(f"The run goes on with changed settings: {changes}.")
    if "images" not in stored:
        notice(f"{path} knows its images only by name, so it cannot tell whether they have been replaced.")


def _run_in(path: Path) -> Run:
    return stored_run(_contents(path))


def _contents(path: Path) -> dict[str, Any]:
    contents = read_file(path, mmap=True)
    return contents if isinstance(contents, dict) else {}


def _unreadable_in(folder: Path) -> list[str]:
    return [file.stem for file in (folder / _UNREADABLE).glob("*.txt")]


def _difference(stored: Run, run: Run, folder: Path) -> str | None:
    if not stored:
        return "was not written by a training run of dino-extend's"
    differing = differences(stored, run, _unreadable_in(folder))
    return f"differs from this spec in its {' and '.join(differing)}" if differing else None


class SafeCheckpointIO(CheckpointIO):
    """Saves atomically with all tensors on the CPU, and loads without running code from the file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_contents(move_data_to_device(checkpoint, "cpu"), path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        return read_file(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class Saver(Callback):
    """Saves the latest checkpoint after every epoch and before a stop, numbered copies at intervals, and the best."""

    def __init__(self, folder: RunFolder, spec: TrainSpec, stop: StopRequest) -> None:
        self.folder, self.spec, self.stop = folder, spec, stop
        self._steps_seen = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._steps_seen = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        for path, reason in batch.unreadable.items() if isinstance(batch, Batch) else ():
            for digest in module.data.identities[0].by_image[path]:
                self.folder.record_unreadable(digest, reason)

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
        if trainer.is_global_zero:
            self.folder.final.unlink(missing_ok=True)  # a run that goes on has outdated it
        trainer.save_checkpoint(self.folder.latest, weights_only=False)
        if numbered and trainer.is_global_zero:
            self.folder.keep_numbered(numbered, self.spec.keep_checkpoints)
