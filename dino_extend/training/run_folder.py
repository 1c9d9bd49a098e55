"""The files of one training run, and whether a folder's run may be resumed."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dino_extend.checkpoint.reading import read_file
from dino_extend.errors import DinoExtendError
from dino_extend.files import atomic_write
from dino_extend.training.data_module import DinoDataModule

RESUME_KEY = "dino_extend_resume"


def identify(data: DinoDataModule) -> dict[str, str]:
    """What makes two runs one experiment. Paths, rates and the number of epochs may change between them."""
    experiment, spec = data.experiment, data.spec
    labels = hashlib.sha256()
    for column in (experiment.train.starts, experiment.train.boxes, experiment.train.rows, experiment.train.coverage):
        labels.update(column.tobytes())
    architecture = spec.model.model_dump(include={"backbone", "num_queries", "hidden_dim", "enc_layers", "dec_layers"})
    return {
        "starting model": experiment.checkpoint.trained_fingerprint if experiment.checkpoint else str(architecture),
        "classes": "\n".join(experiment.classes),
        "training data": labels.hexdigest(),
        "retention mode": spec.train.retention.mode,
        "optimiser": spec.train.optim.optimizer,
        "frozen parts": str((sorted(spec.train.freeze), spec.model.train_backbone, spec.model.use_dn)),
        "batch size": str((spec.dataset.batch_size, spec.train.accumulate_grad_batches)),
        "seed": str(spec.train.seed),
    }


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def latest(self) -> Path:
        return self.path / "dino_model_latest.pth"

    @property
    def best(self) -> Path:
        return self.path / "dino_model_best.pth"

    def checkpoints(self) -> list[Path]:
        return [path for path in (self.latest, self.best, *self._numbered()) if path.exists()]

    def resume_point(self, data: DinoDataModule) -> Path | None:
        """The checkpoint to go on from, if any. Raises rather than mix two experiments in one folder."""
        asked, identity = data.spec.train.resume_training_checkpoint_path, identify(data)
        if asked and (difference := _difference(asked, identity)):
            raise DinoExtendError(
                f"train.resume_training_checkpoint_path is {asked}, which {difference}. "
                "To start a new run from its weights, give it as train.pretrained_model_path instead."
            )
        own = next((path for path in (self.latest, *reversed(self._numbered()), self.best) if path.exists()), None)
        if own and (difference := _difference(own, identity)):
            raise DinoExtendError(
                f"{self.path} holds another experiment: {own.name} {difference}. "
                "Choose another folder with results_dir=NAME, or move this one away."
            )
        return asked or own

    def keep_numbered(self, name: str, most: int) -> None:
        """Copy the latest checkpoint under `name`, and remove the oldest copies beyond `most`."""
        if most:
            with self.latest.open("rb") as source, atomic_write(self.path / name) as copy:
                shutil.copyfileobj(source, copy)
        for stale in self._numbered()[::-1][most:]:
            stale.unlink()

    def remove_partial_files(self) -> None:
        """What a killed run was writing."""
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    def _numbered(self) -> list[Path]:
        return sorted(self.path.glob("model_epoch_*.pth"), key=lambda path: (path.stat().st_mtime_ns, path.name))


def _difference(path: Path, identity: dict[str, str]) -> str | None:
    contents: Any = read_file(path, mmap=True)
    if not isinstance(contents, dict) or RESUME_KEY not in contents:
        return "holds no training state of dino-extend's"
    stored = contents[RESUME_KEY]["experiment"]
    differing = [name for name, value in identity.items() if stored.get(name) != value]
    return f"differs from this spec in its {' and '.join(differing)}" if differing else None
