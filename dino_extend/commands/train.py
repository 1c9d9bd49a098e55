"""`dino-extend train`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import fill
from typing import Any

from pytorch_lightning import Callback, Trainer

from dino_extend.checkpoint.add_on_file import SUFFIX, AddOnsSource, as_paths, save_add_on
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.core.classes import file_stem
from dino_extend.core.display import Displayed, Figure, is_main_process, notice, quiet
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import StatusLog, write_json, write_text
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.conditions import size_note
from dino_extend.evaluation.held_out import HeldOut
from dino_extend.evaluation.learning import Learning
from dino_extend.evaluation.report import gains_and_losses, write_report
from dino_extend.evaluation.verdict import Verdict
from dino_extend.retention.pseudo_labels import write_coco
from dino_extend.spec import Spec, SpecSource, load_spec
from dino_extend.spec.overrides import with_paths
from dino_extend.training.cross_validation import out_of_fold_detections
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.final_check import final_comparison
from dino_extend.training.hardware import process_count
from dino_extend.training.identity import describe_run
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochReporter
from dino_extend.training.run_folder import LABELS_FILE, MODEL_FOLDER, PLAN_FILE, SPEC_FILE, RunFolder, Saver
from dino_extend.training.signals import StopRequest
from dino_extend.training.trainer import build_trainer, explained_extensions, handle_oom, quiet_lightning


@dataclass(frozen=True)
class TrainResult(Displayed):
    checkpoint: Path | None  # the final weights with the state to resume from; None after a dry run
    best_checkpoint: Path | None = None  # this and the next are None without validation data
    comparison: Comparison | None = None
    report: Path | None = None  # None if there is neither validation data nor a starting detector
    exact: bool = False
    verdict: Verdict | None = None  # None without a starting detector
    held_out: HeldOut | None = None  # None without held-out replay images
    input_sizes: tuple[Preprocessing, Preprocessing] | None = None  # before and after
    mode: str | None = None  # never `auto`
    branch_depth: str | None = None  # only in exact mode
    model_folder: Path | None = None  # for `from_pretrained`; only of a transformers detector without an add-on
    framework: str = "TAO"  # that the starting model came from
    weights: Path | None = None  # those of `checkpoint`, without the training state
    add_ons: tuple[Path, ...] = ()  # the file of each add-on that trained, the newest last
    learning: Learning | None = None  # None without a new class
    failures: tuple[str, ...] = ()  # why `ok` is false

    @property
    def ok(self) -> bool:
        """False if old classes were lost, or a new one was not learnt."""
        return not self.failures

    @property
    def add_on(self) -> Path | None:
        """The new classes' add-on or, without any, the one that trained on."""
        return self.add_ons[-1] if self.add_ons else None

    def _paragraphs(self) -> list[object]:
        if not is_main_process():  # every process of a distributed run prints its result
            return []
        if self.checkpoint is None:
            return ["The dry run passed. Nothing was saved."]
        files = {
            "Weights": self.weights,
            "Add-on": ", ".join(map(str, self.add_ons)),
            "Best by validation": self.best_checkpoint,
            "To resume from": self.checkpoint,
            "Report": self.report,
            "For transformers": self.model_folder,
        }
        lines = [f"{name}: {path}" for name, path in files.items() if path]
        size = fill(size_note(*self.input_sizes), 100) if self.input_sizes else ""
        evidence = [self.comparison] if self.comparison else [self.verdict, self.learning, size, self.held_out]
        mode = [_mode_note(self.mode, self.framework)] if self.mode else []
        return [*evidence, "\n".join(mode + lines)]

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison) if self.comparison else []


@working("Preparing to train")
def train(spec: SpecSource, overrides: Sequence[str] = (), *, add_ons: AddOnsSource = ()) -> TrainResult:
    """Validate, train, and compare the result with the starting model. A rerun resumes.

    Writes to `<results_dir>/train/`, where the final weights are `dino_model_final.pth`.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        add_ons: Add-on files for the starting model. Replaces `train.add_ons`.

    Returns:
        The paths `.weights`, `.add_on`, `.checkpoint` (the weights with the training state), `.best_checkpoint` and
        `.report`, the before-and-after `.comparison`, and the `.verdict`, whose `.status` says whether the old classes
        were `kept`, had a `small loss`, were `lost` or are `not verified`. `.learning` says the same of the new
        classes, and `.ok` is false if either went wrong.
    """
    return run_training(
        *open_run(load_spec(spec, with_paths(overrides, "train.add_ons", as_paths(add_ons)), task="train"))
    )


def open_run(given: Spec) -> tuple[DinoDataModule, bool]:
    """The checked data under the run's plan, and whether the run replaces a stored one whose data has changed."""
    folder = RunFolder(given.task_dir("train"))
    with handle_oom(given):
        stored = {} if given.train.is_dry_run else folder.pinned_values(given)
        data = DinoDataModule(given, pinned=stored)
        may_restart = bool(stored) and not given.train.resume_training_checkpoint_path
        if starts_again := may_restart and folder.holds_earlier_data(describe_run(data, process_count(given.train))):
            with quiet():  # the data has been reported on
                data = DinoDataModule(given)
            notice(str(data.plan))
    return data, starts_again


def run_training(data: DinoDataModule, starts_again: bool) -> TrainResult:
    spec, module, folder = data.spec, DinoModule(data), RunFolder(data.spec.task_dir("train"))
    with quiet_lightning(), explained_extensions(spec.train):
        if spec.train.is_dry_run:
            with handle_oom(spec):
                build_trainer(module, folder.path, []).fit(module, data)
            return TrainResult(None)
        return _train(module, folder, starts_again)


def _train(module: DinoModule, folder: RunFolder, starts_again: bool) -> TrainResult:
    data, spec = module.data, module.spec
    status, stop = StatusLog(folder.path), StopRequest()
    # The save comes before the epoch's line, which a full disk or a closed pipe could make fail.
    callbacks = [stop, _Claim(folder, starts_again), Saver(folder, spec.train, stop), EpochReporter(status)]
    with handle_oom(spec):  # it tries the kernels, on a GPU that another program may have filled
        trainer = build_trainer(module, folder.path, callbacks)
    with folder.locked():
        _protect_inputs(folder, spec)
        resume_from = None if starts_again else folder.resume_point(describe_run(data, trainer.world_size), spec)
        if resume_from:
            notice(f"Resuming from {resume_from}.")
        with stop, status, handle_oom(spec):
            trainer.fit(module, data, ckpt_path=resume_from)
            return _finish(trainer, module, folder, resume_from)


def _protect_inputs(folder: RunFolder, spec: Spec) -> None:
    outputs = [*folder.checkpoints(), folder.path / MODEL_FOLDER, *folder.path.glob(f"*{SUFFIX}")]
    for start in filter(None, [spec.train.pretrained_model_path, *spec.train.add_ons]):
        if any(start.exists() and output.exists() and start.samefile(output) for output in outputs):
            raise DinoExtendError(
                f"{start} is an input, and inputs are never overwritten. To train on from it, choose another folder "
                "with results_dir=NAME."
            )


class _Claim(Callback):
    """Makes the folder this run's, once every rank has seen what it held."""

    def __init__(self, folder: RunFolder, starts_again: bool) -> None:
        self.folder, self.starts_again = folder, starts_again

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage == "fit" and trainer.is_global_zero:
            if self.starts_again:
                self.folder.archive_earlier()
            spec, copy = module.spec, self.folder.path / SPEC_FILE
            if spec.path is None or spec.path.resolve() != copy.resolve():
                write_text(copy, spec.to_yaml())
            write_json(self.folder.path / PLAN_FILE, module.data.plan.to_json())


@working("Finishing")
def _finish(trainer: Trainer, module: DinoModule, folder: RunFolder, resumed_from: Path | None) -> TrainResult:
    data, report = module.data, None
    # The last epoch fell between validations, none was left, or calibration has changed which labels are replaced.
    if data.experiment.val and (not module.is_validated or data.spec.model.class_replaces):
        trainer.validate(module, data, verbose=False)
        if trainer.is_global_zero:
            folder.store_validation(module.to_checkpoint().metadata, trainer.global_step)
    if (folds := data.spec.train.folds) and not data.experiment.val and (found := out_of_fold_detections(data, folds)):
        module.validation.score_folds(found, trainer.current_epoch, trainer.global_step, module.detector)
    retention, evidence, trained = data.retention, final_comparison(module), module.to_checkpoint()
    trained = replace(trained, metadata=replace(trained.metadata, failures=tuple(evidence.failures)))
    learnt = [config for config in trained.metadata.add_ons if config.columns[0] not in retention.old_ids]
    add_ons = {config.name: folder.path / f"{file_stem([config.name])}{SUFFIX}" for config in learnt}
    model_folder = folder.path / MODEL_FOLDER if trained.layout.has_folder_form and not learnt else None
    if trainer.is_global_zero:
        folder.save_final(trained, module.run)
        for name, path in add_ons.items():
            save_add_on(trained, name, path)
        if model_folder:
            save_checkpoint(trained, model_folder)
        if module.comparison or evidence.verdict:
            subtitle = (
                f"The starting model against the trained one. {_mode_note(retention.mode, trained.layout.framework)}"
            )
            report = write_report(evidence, folder.path, subtitle)
        if data.spec.train.retention.write_labels and (labels := data.make_targets().pseudo_labels):
            path = folder.path / LABELS_FILE
            write_coco(path, data.experiment.train, labels, data.experiment.classes)
            notice(f"The pseudo-labels are in {path}.")
    trainer.strategy.barrier()  # so that every rank returns to files that are there
    latest = folder.latest if folder.latest.exists() else resumed_from
    best = folder.best if folder.best.exists() else None
    return TrainResult(
        latest,
        best,
        evidence if module.comparison else None,
        report,
        exact=bool(learnt),
        verdict=evidence.verdict,
        held_out=evidence.held_out,
        input_sizes=evidence.input_sizes,
        mode=retention.mode,
        branch_depth=getattr(learnt[-1].head, "depth", None) if learnt else None,
        model_folder=model_folder,
        framework=trained.layout.framework,
        weights=folder.final,
        learning=evidence.learning,
        failures=trained.metadata.failures,
        add_ons=tuple(add_ons.values()),
    )


def _mode_note(mode: str, framework: str) -> str:
    return f"Retention mode: {mode}." + f" {framework} cannot load a model with an add-on." * (
        mode == "exact" and bool(framework)
    )
