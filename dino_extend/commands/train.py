"""`dino-extend train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

from pytorch_lightning import Trainer

from dino_extend.checkpoint.detector import is_transformers
from dino_extend.checkpoint.store import save_checkpoint
from dino_extend.core.display import Displayed, Figure, is_main_process, notice
from dino_extend.core.files import StatusLog, refuse_to_overwrite, write_text
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.core.progress import working
from dino_extend.evaluation.comparison import Comparison, size_note
from dino_extend.evaluation.held_out import HeldOut
from dino_extend.evaluation.report import gains_and_losses, write_report
from dino_extend.evaluation.verdict import Verdict
from dino_extend.retention.pseudo_labels import write_coco
from dino_extend.retention.strategy import INFERENCE_COSTS
from dino_extend.spec import SpecSource, load_spec
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.final_check import final_comparison
from dino_extend.training.identity import describe_run
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochReporter
from dino_extend.training.run_folder import RunFolder, Saver
from dino_extend.training.signals import StopRequest
from dino_extend.training.trainer import build_trainer, explained_extensions, handle_oom, quiet_lightning

MODEL_FOLDER = "model"
EXACT_NOTE = "This is an exact-mode file: on the same input its old outputs do not change, and {} cannot load it."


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
    model_folder: Path | None = None  # for `from_pretrained`; only of a transformers detector without a branch
    framework: str = "TAO"  # that the starting model came from
    weights: Path | None = None  # those of `checkpoint`, without the training state

    def _paragraphs(self) -> list[object]:
        if not is_main_process():  # every process of a distributed run prints its result
            return []
        if self.checkpoint is None:
            return ["The dry run passed. Nothing was saved."]
        files = {
            "Weights": self.weights,
            "Best by validation": self.best_checkpoint,
            "To resume from": self.checkpoint,
            "Report": self.report,
            "For transformers": self.model_folder,
        }
        lines = [f"{name}: {path}" for name, path in files.items() if path] + [
            EXACT_NOTE.format(self.framework)
        ] * self.exact
        size = fill(size_note(*self.input_sizes), 100) if self.input_sizes else ""
        evidence = [self.comparison] if self.comparison else [self.verdict, size, self.held_out]
        mode = [_mode_note(self.mode, self.branch_depth)] if self.mode else []
        return [*evidence, "\n".join(mode + lines)]

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison) if self.comparison else []


@working("Preparing to train")
def train(spec: SpecSource, overrides: Sequence[str] = ()) -> TrainResult:
    """Validate, train, and compare the result with the starting model. A rerun resumes.

    Writes to `<results_dir>/train/`, where the final weights are `dino_model_final.pth`.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.

    Returns:
        The paths `.weights`, `.checkpoint` (the same with the training state), `.best_checkpoint` and `.report`, the
        before-and-after `.comparison`, and the `.verdict`, whose `.status` says whether the old classes were `kept`,
        `lost` or `not verified`.
    """
    given = load_spec(spec, overrides, task="train")
    folder = RunFolder(given.task_dir("train"))
    with handle_oom(given):
        data = DinoDataModule(given, pinned={} if given.train.is_dry_run else folder.pinned_values(given))
    spec, module = data.spec, DinoModule(data)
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
            return _finish(trainer, module, folder, resume_from)


def _claim(folder: RunFolder, data: DinoDataModule, processes: int) -> Path | None:
    """Make the folder this experiment's, and return the checkpoint to resume from."""
    spec, copy = data.spec, folder.path / "experiment.yaml"
    for checkpoint in [*folder.checkpoints(), folder.path / MODEL_FOLDER]:
        refuse_to_overwrite(checkpoint, filter(None, [spec.train.pretrained_model_path]))
    resume_from = folder.resume_point(describe_run(data, processes), spec)
    if resume_from:
        notice(f"Resuming from {resume_from}, in retention mode {spec.train.retention.mode}.")
    if is_main_process():
        folder.remove_partial_files()
        if spec.path is None or spec.path.resolve() != copy.resolve():
            write_text(copy, spec.to_yaml())
    return resume_from


@working("Finishing")
def _finish(trainer: Trainer, module: DinoModule, folder: RunFolder, resumed_from: Path | None) -> TrainResult:
    data, report = module.data, None
    if data.experiment.val and not module.is_validated:  # the last epoch fell between validations, or none was left
        trainer.validate(module, data, verbose=False)
        if trainer.is_global_zero:
            folder.store_thresholds(module.validation.thresholds, trainer.global_step)
    retention, evidence = data.spec.train.retention, final_comparison(module)
    depth = retention.branch_depth if retention.mode == "exact" else None
    is_portable = is_transformers(data.experiment.checkpoint) and not module.detector.has_branches
    model_folder = folder.path / MODEL_FOLDER if is_portable else None
    if trainer.is_global_zero:
        trained = module.to_checkpoint()
        folder.save_final(trained, module.run)
        if model_folder:
            save_checkpoint(trained, model_folder)
        if module.comparison or evidence.verdict:
            subtitle = f"The starting model against {folder.final}. {_mode_note(retention.mode, depth)}."
            report = write_report(evidence, folder.path, subtitle)
        if retention.write_labels and (labels := data.make_targets().pseudo_labels):
            path = folder.path / "model_labels.json"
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
        exact=module.detector.has_branches,
        verdict=evidence.verdict,
        held_out=evidence.held_out,
        input_sizes=evidence.input_sizes,
        mode=retention.mode,
        branch_depth=depth,
        model_folder=model_folder,
        framework=data.retention.framework,
        weights=folder.final,
    )


def _mode_note(mode: str, branch_depth: str | None) -> str:
    branch = f", with branch_depth {branch_depth}, which {INFERENCE_COSTS[branch_depth]}" if branch_depth else ""
    return f"Retention mode: {mode}{branch}"
