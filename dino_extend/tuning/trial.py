"""Trains one trial. It leaves logs and figures, but no weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pytorch_lightning import Callback, LightningModule, Trainer

from dino_extend.checkpoint.architecture import read_architecture
from dino_extend.errors import DinoExtendError
from dino_extend.evaluation.detections import Detections
from dino_extend.files import write_json, write_text
from dino_extend.results import StatusLog
from dino_extend.spec import Spec
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.extensions import explained_extensions
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochReporter
from dino_extend.training.trainer import build_trainer, explained_shortages, quiet_lightning
from dino_extend.tuning.records import Figures
from dino_extend.tuning.settings import quiet

Answers = dict[str, tuple[object, list[Detections]]]  # for each of the old model's passes: its last question and answer


class SetupError(DinoExtendError):
    """A trial's data, model or callbacks cannot be built."""


class TrialData(DinoDataModule):
    """Takes the old model's detections from an earlier trial, if that asked the same."""

    def __init__(self, spec: Spec, answers: Answers) -> None:
        with quiet():
            super().__init__(spec)
        self._answers = answers

    def _ask_old_model(self, paths: Sequence[Path], count: int, lowest_score: float, title: str) -> list[Detections]:
        checkpoint = self.experiment.checkpoint
        architecture = checkpoint and read_architecture(checkpoint, self.spec.model)
        question = (list(paths), count, lowest_score, self.experiment.preprocessing, architecture)
        if title not in self._answers or self._answers[title][0] != question:
            self._answers[title] = question, super()._ask_old_model(paths, count, lowest_score, title)
        return self._answers[title][1]


class Pruner(Callback):
    def __init__(self, is_weak: Callable[[Figures], bool]) -> None:
        self.is_weak = is_weak
        self.has_pruned = False

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule)
        # A trial that has got to its end anyway is kept.
        has_ended = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if module.is_validated and self.is_weak(_figures(module)) and not has_ended:
            self.has_pruned = trainer.should_stop = True


def run_trial(spec: Spec, answers: Answers, is_weak: Callable[[Figures], bool]) -> tuple[Figures, bool]:
    """The figures of the last weights, and whether the trial was pruned."""
    folder = spec.task_dir("train")
    write_text(folder / "experiment.yaml", spec.to_yaml())
    status, pruner = StatusLog(folder), Pruner(is_weak)
    with status, quiet_lightning(), explained_extensions(spec.train), explained_shortages(spec):
        try:
            data = TrialData(spec, answers)
            with quiet():
                module = DinoModule(data)
            trainer = build_trainer(module, folder, [EpochReporter(status), pruner], saves=False)
        except DinoExtendError as error:
            raise SetupError(str(error)) from error
        trainer.fit(module, data)
        if not module.is_validated:  # the last epoch fell between validations, or the trial stopped early
            trainer.validate(module, data, verbose=False)
        assert module.comparison is not None
        write_json(folder / "report.json", module.comparison.to_json())
    return _figures(module), pruner.has_pruned


def _figures(module: DinoModule) -> Figures:
    comparison = module.comparison
    assert comparison is not None
    new_ap = 100 * (comparison.means()["new_mAP"] or 0.0)
    return Figures(int(comparison.history[-1]["epoch"]), new_ap, comparison.worst_drop)
