"""`dino-extend train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import Trainer

from dino_extend.core.display import Displayed, Figure, is_main_process, notice
from dino_extend.core.files import StatusLog, refuse_to_overwrite, write_text
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.report import gains_and_losses, write_report
from dino_extend.retention.pseudo_labels import write_coco
from dino_extend.spec import SpecSource
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.identity import describe_run
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochReporter
from dino_extend.training.run_folder import RunFolder, Saver
from dino_extend.training.signals import StopRequest
from dino_extend.training.trainer import build_trainer, explained_extensions, handle_oom, quiet_lightning

EXACT_NOTE = "This is an exact-mode file: its old outputs are unchanged, and TAO cannot load it."


@dataclass(frozen=True)
class TrainResult(Displayed):
    checkpoint: Path | None  # the final weights; None after a dry run
    best_checkpoint: Path | None = None  # this and the next two are None without validation data
    comparison: Comparison | None = None
    report: Path | None = None
    exact: bool = False

    def _paragraphs(self) -> list[object]:
        if not is_main_process():  # every process of a distributed run prints its result
            return []
        if self.checkpoint is None:
            return ["The dry run passed. Nothing was saved."]
        files = {"Weights": self.checkpoint, "Best by validation": self.best_checkpoint, "Report": self.report}
        lines = [f"{name}: {path}" for name, path in files.items() if path] + [EXACT_NOTE] * self.exact
        return [self.comparison, "\n".join(lines)]

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison) if self.comparison else []


def train(spec: SpecSource, overrides: Sequence[str] = ()) -> TrainResult:
    """Validate, train, and compare the result with the starting model. A rerun resumes.

    Writes to `<results_dir>/train/`, where the final weights are `dino_model_latest.pth`.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.

    Returns:
        The paths `.checkpoint`, `.best_checkpoint` and `.report`, and the before-and-after `.comparison`.
    """
    data = DinoDataModule(spec, overrides)
    spec, folder = data.spec, RunFolder(data.spec.task_dir("train"))
    module = DinoModule(data)
    with quiet_lightning(), explained_extensions(spec.train):
        if spec.train.is_dry_run:
            with handle_oom(spec):
                build_trainer(module, folder.path, []).fit(module, data)
            return TrainResult(None)
        return _train(module, folder)


def _train(module: DinoModule, folder: RunFolder) -> TrainResult:
    data, spec = module.data, module.spec
    status, stop = StatusLog(folder.path), StopRequest()
    # The save comes before the epoch's line, which a full disk or a closed pipe could make fail.
    callbacks = [stop, Saver(folder, spec.train, stop), EpochReporter(status)]
    with handle_oom(spec):  # it tries the kernels, on a GPU that another program may have filled
        trainer = build_trainer(module, folder.path, callbacks)
    with folder.locked():
        resume_from = _claim(folder, data, trainer.world_size)
        with stop, status, handle_oom(spec):
            trainer.fit(module, data, ckpt_path=resume_from)
            return _finish(trainer, module, folder)


def _claim(folder: RunFolder, data: DinoDataModule, processes: int) -> Path | None:
    """Make the folder this experiment's, and return the checkpoint to resume from."""
    spec, copy = data.spec, folder.path / "experiment.yaml"
    for checkpoint in folder.checkpoints():
        refuse_to_overwrite(checkpoint, filter(None, [spec.train.pretrained_model_path]))
    resume_from = folder.resume_point(describe_run(data, processes), spec)
    if resume_from:
        notice(f"Resuming from {resume_from}.")
    if is_main_process():
        folder.remove_partial_files()
        if spec.path is None or spec.path.resolve() != copy.resolve():
            write_text(copy, spec.to_yaml())
    return resume_from


def _finish(trainer: Trainer, module: DinoModule, folder: RunFolder) -> TrainResult:
    data, report = module.data, None
    if data.experiment.val and not module.is_validated:  # the last epoch fell between validations, or none was left
        trainer.validate(module, data, verbose=False)
    if trainer.is_global_zero:
        if module.comparison:
            report = write_report(module.comparison, folder.path, f"The starting model against {folder.latest}.")
        if data.spec.train.retention.write_labels and (labels := data.make_targets().pseudo_labels):
            path = folder.path / "model_labels.json"
            write_coco(path, data.experiment.train, labels, data.experiment.classes)
            notice(f"The pseudo-labels are in {path}.")
    trainer.strategy.barrier()  # so that every rank returns to files that are there
    final = folder.latest if folder.latest.exists() else data.spec.train.resume_training_checkpoint_path
    best = folder.best if folder.best.exists() else None
    return TrainResult(final, best, module.comparison, report, exact=module.detector.has_branches)
