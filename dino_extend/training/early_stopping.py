"""Ends a run whose validation metric has stopped improving."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pytorch_lightning import Callback, LightningModule, Trainer

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.train import EarlyStoppingSpec
from dino_extend.training.identity import is_same_validation
from dino_extend.training.module import DinoModule

MONITORS = get_args(EarlyStoppingSpec.model_fields["monitor"].annotation)


class EarlyStop(Callback):
    """Checkpoints store the metrics rather than the decision, so a rerun applies its own patience.

    Lightning's EarlyStopping would restore the old patience, and train a stopped run for another epoch.
    """

    def __init__(self, module: DinoModule) -> None:
        if not module.data.experiment.val:
            raise DinoExtendError(
                "train.early_stopping.patience is set, but there is no validation data to judge by. "
                "Add dataset.val_data_sources, or remove the patience."
            )
        self.module, self.spec = module, module.spec.train.early_stopping
        self.metrics: list[dict[str, float]] = []  # one entry per validation

    def state_dict(self) -> dict[str, Any]:
        return {"validation": self.module.run["validation"], "figures": self.metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.metrics = _stored_metrics(state_dict, self.module.run)

    def on_fit_start(self, trainer: Trainer, _: LightningModule) -> None:
        trainer.should_stop |= has_stalled(self.metrics, self.spec)

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        if trainer.state.fn == "fit" and self.module.is_validated:
            logged = trainer.callback_metrics
            self.metrics.append({name: float(logged[name]) for name in MONITORS if name in logged})

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        if has_stalled(self.metrics, self.spec) and trainer.current_epoch + 1 != trainer.max_epochs:
            trainer.should_stop = True

    def on_fit_end(self, trainer: Trainer, _: LightningModule) -> None:
        # After a resume that takes no step, Lightning counts the saved epoch only if it was the last of all.
        epochs: Any = trainer.fit_loop.epoch_progress.current  # typed without its `processed`
        epochs.completed = epochs.processed
        if trainer.should_stop and has_stalled(self.metrics, self.spec):
            notice(
                f"Stopping early: {self.spec.monitor} has not improved, and train.early_stopping.patience "
                f"({self.spec.patience}) is used up. Raise it to train on."
            )


def has_stalled(metrics: Sequence[Mapping[str, float]], spec: EarlyStoppingSpec) -> bool:
    best, waited = -math.inf, 0
    for value in (entry[spec.monitor] for entry in metrics if spec.monitor in entry):
        best, waited = (value, 0) if value > best + spec.min_delta else (best, waited + 1)
    return spec.patience is not None and waited >= spec.patience


def stays_stopped(checkpoint: Mapping[str, Any], run: Mapping[str, Any], spec: EarlyStoppingSpec) -> bool:
    """Whether a run resumed from this checkpoint's contents would take no further step."""
    return has_stalled(_stored_metrics(checkpoint.get("callbacks", {}).get(EarlyStop.__name__, {}), run), spec)


def _stored_metrics(state: Mapping[str, Any], run: Mapping[str, Any]) -> list[dict[str, float]]:
    """Metrics measured on other validation data are ignored."""
    return state["figures"] if state and is_same_validation(state["validation"], run) else []
