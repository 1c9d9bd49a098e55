"""One worker's part in a study: runs trials until there are enough, and keeps the table and the best spec current."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from dino_extend.core.classes import is_background, short_list
from dino_extend.core.display import logger, quiet, warn
from dino_extend.core.errors import DinoExtendError, DivergenceError, OutOfMemoryError
from dino_extend.core.files import StatusLog, refuse_to_overwrite, write_json, write_text
from dino_extend.retention.disk_cache import Cache, cache_folder, open_cache
from dino_extend.spec import Spec
from dino_extend.spec.migration import UNGROUPED, pin
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.final_check import final_comparison
from dino_extend.training.hardware import process_count
from dino_extend.training.module import DinoModule
from dino_extend.training.progress import EpochReporter
from dino_extend.training.signals import StopAtOnce
from dino_extend.training.trainer import build_trainer, explained_extensions, handle_oom, quiet_lightning
from dino_extend.tuning.records import TrialMetrics, TrialRecord, as_csv, winner
from dino_extend.tuning.settings import label, with_values
from dino_extend.tuning.space import Space
from dino_extend.tuning.study import SharedStudy, describe_study, explained_storage, pinned_values

TABLE, BEST_SPEC = "trials.csv", "best.yaml"
STOPPED = "Stopped. The same command goes on with the study, and runs an unfinished trial again."


def search(spec: Spec) -> list[TrialRecord]:
    """Run trials until the study is full, and return all its trials."""
    folder = spec.task_dir("tune")
    check_spec(spec)
    refuse_to_overwrite(folder / BEST_SPEC, filter(None, [spec.path]))
    with _quiet_optuna(), explained_storage(folder), StopAtOnce(STOPPED):
        cache = open_cache(spec)
        study = _open_study(spec, folder, cache)
        while trial := study.begin_trial():
            with study.running(trial):
                _run(study, trial, cache)
            _write_results(study)
            gc.collect()  # a Trainer and its module refer to each other
            torch.cuda.empty_cache()
        return _write_results(study)


def _open_study(spec: Spec, folder: Path, cache: Cache) -> SharedStudy:
    """What `auto` decides holds for the whole study, unless that key is searched."""
    with quiet():
        searched = Space(spec).dimensions
    data = DinoDataModule(spec, cache=cache, pinned=pinned_values(folder))
    check_data(data)
    with quiet():
        spec = pin(spec, {key: value for key, value in data.plan.values.items() if key not in searched}, "tune")
    space = Space(spec)
    return SharedStudy(folder, space, describe_study(data, space))


def _run(study: SharedStudy, trial: optuna.Trial, cache: Cache) -> None:
    values = study.space.values(trial.params)
    logger.info("\nTrial %d: %s", trial.number, "  ".join(f"{key}={label(value)}" for key, value in values.items()))
    folder = study.path.with_name(f"trial_{trial.number:03}")
    spec = with_values(study.space.spec, values | {"train.results_dir": folder})
    try:
        metrics, pruned = run_trial(spec, cache, partial(study.is_weak, trial), study.description["pinned"])
    except (DivergenceError, OutOfMemoryError, SetupError) as error:
        reason = _why_it_failed(study, error)
        study.fail(trial, reason)
        warn(f"Trial {trial.number} failed. {reason}")
        return
    study.finish(trial, metrics, pruned)
    ending = "was pruned" if pruned else "finished"
    logger.info("Trial %d %s: new-class AP %.1f, worst drop %.1f.", trial.number, ending, metrics.new_ap, metrics.drop)


def _why_it_failed(study: SharedStudy, error: DinoExtendError) -> str:
    """Raises unless the trial's own values caused the error. Retrying those would block every rerun."""
    if not isinstance(error, SetupError):
        return "It diverged." if isinstance(error, DivergenceError) else "It ran out of memory."
    if not any(record.figures for record in study.records()):
        raise error  # the spec may be at fault, and can still be changed
    with quiet():
        DinoModule(DinoDataModule(study.space.spec))  # raises if the data or the starting model has gone since
    return f"Its values cannot be used: {' '.join(str(error).split())}"


def _write_results(study: SharedStudy) -> list[TrialRecord]:
    spec, folder = study.space.spec, study.path.parent
    with study.turn:  # or a slower worker could put back an older table
        records = study.records()
        write_text(folder / TABLE, as_csv(records, spec.tune.max_drop))
        if best := winner(records, spec.tune.max_drop):
            # A folder for each winner, as `train` would refuse that of an earlier one.
            paths = {"results_dir": folder / f"best_{best.number:03}", "train.retention.cache_dir": cache_folder(spec)}
            best_spec = with_values(spec, best.values | paths)
            write_text(folder / BEST_SPEC, f"# Trial {best.number}, the best of its study.\n{best_spec.to_yaml()}")
        else:
            (folder / BEST_SPEC).unlink(missing_ok=True)  # it was the best under a looser limit
    return records


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            warnings.filterwarnings("ignore", "Heartbeat of storage")  # `ask` starts none, so SharedStudy does
            warnings.filterwarnings("ignore", "The distribution is specified by")  # the steps end short of `high`
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def check_spec(spec: Spec) -> None:
    if not spec.dataset.val_data_sources:
        raise DinoExtendError("tune scores its trials on validation data. Add dataset.val_data_sources to the spec.")
    for name in ("is_dry_run", "resume_training_checkpoint_path"):
        if getattr(spec.train, name):
            raise DinoExtendError(f"train.{name} is set, but each trial is a whole run. Add train.{name}=null.")
    if (count := process_count(spec.train)) > 1:
        raise DinoExtendError(
            f"A trial trains on one device, not {count}. Start a `dino-extend tune` for each GPU, with no launcher "
            "and with train.num_gpus=1 train.gpu_ids=[N]. They share the study."
        )


def check_data(data: DinoDataModule) -> None:
    classes, validation = data.experiment.classes, data.experiment.val
    class_ids = [
        class_id
        for class_id in (*data.retention.new_ids, *data.retention.continued_ids)
        if not is_background(classes[class_id])
    ]
    if not class_ids:
        raise DinoExtendError(
            f"tune scores the AP of new classes, but {data.spec.train.pretrained_model_path} has none to learn. "
            "Name one in model.add_classes."
        )
    if not validation or not validation.box_counts()[class_ids].any():
        names = short_list([classes[class_id] for class_id in class_ids])
        raise DinoExtendError(
            f"tune scores the AP of {names}, of which dataset.val_data_sources "
            "has no boxes. Add validation images that are labelled with some."
        )


class SetupError(DinoExtendError):
    """A trial's data, model or callbacks cannot be built."""


class Pruner(Callback):
    def __init__(self, is_weak: Callable[[TrialMetrics], bool]) -> None:
        self.is_weak = is_weak
        self.has_pruned = False

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert isinstance(module, DinoModule)
        # A trial that has finished anyway is not pruned.
        has_ended = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if module.is_validated and self.is_weak(_metrics(module)) and not has_ended:
            self.has_pruned = trainer.should_stop = True


def run_trial(
    spec: Spec, cache: Cache, is_weak: Callable[[TrialMetrics], bool], pinned: Mapping[str, Any]
) -> tuple[TrialMetrics, bool]:
    """The metrics of the last weights, and whether the trial was pruned."""
    folder = spec.task_dir("train")
    write_text(folder / "experiment.yaml", spec.to_yaml())
    status, pruner = StatusLog(folder), Pruner(is_weak)
    with status, quiet_lightning(), explained_extensions(spec.train), handle_oom(spec):
        try:
            with quiet():
                data = DinoDataModule(
                    spec, cache=cache, pinned={key: pinned[key] for key in [UNGROUPED] if key in pinned}
                )
                module = DinoModule(data)
            trainer = build_trainer(module, folder, [EpochReporter(status), pruner], saves=False)
        except DinoExtendError as error:
            raise SetupError(str(error)) from error
        trainer.fit(module, data)
        if not module.is_validated:  # the last epoch fell between validations, or the trial stopped early
            trainer.validate(module, data, verbose=False)
        write_json(folder / "report.json", final_comparison(module).to_json())
    return _metrics(module), pruner.has_pruned


def _metrics(module: DinoModule) -> TrialMetrics:
    comparison = module.comparison
    assert comparison is not None
    new_ap = 100 * (comparison.means()["new_mAP"] or 0.0)
    return TrialMetrics(int(comparison.history[-1]["epoch"]), new_ap, comparison.worst_drop)
