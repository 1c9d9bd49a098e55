"""One worker's part in a study: runs trials until there are enough, and keeps the table and the best spec current."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import optuna
import torch

from dino_extend.errors import DinoExtendError
from dino_extend.files import refuse_to_overwrite, write_text
from dino_extend.messages import logger, warn
from dino_extend.spec import Spec, load_spec
from dino_extend.spec.values import PLAIN_SHARE_KEY
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.faults import DivergenceError, MemoryShortageError
from dino_extend.training.module import DinoModule
from dino_extend.training.signals import StopAtOnce
from dino_extend.tuning.checks import check_data, check_spec
from dino_extend.tuning.identity import describe_study
from dino_extend.tuning.records import TrialRecord, as_csv, winner
from dino_extend.tuning.settings import label, quiet, with_values
from dino_extend.tuning.space import Space
from dino_extend.tuning.study import SharedStudy, explained_storage
from dino_extend.tuning.trial import Answers, SetupError, run_trial

TABLE, BEST_SPEC = "trials.csv", "best.yaml"
STOPPED = "Stopped. The same command goes on with the study, and runs an unfinished trial again."


def search(spec: Spec) -> list[TrialRecord]:
    """Every trial of the study, once no more are to be begun."""
    folder = spec.task_dir("tune")
    check_spec(spec)
    refuse_to_overwrite(folder / BEST_SPEC, filter(None, [spec.path]))
    with _quiet_optuna(), explained_storage(folder), StopAtOnce(STOPPED):
        study = _open_study(spec, folder)
        answers: Answers = {}
        while trial := study.begin_trial():
            with study.running(trial):
                _run(study, trial, answers)
            _write_results(study)
            gc.collect()  # a Trainer and its module refer to each other
            torch.cuda.empty_cache()
        return _write_results(study)


def _open_study(spec: Spec, folder: Path) -> SharedStudy:
    space, data = Space(spec), DinoDataModule(spec)
    check_data(data)
    study = SharedStudy(folder, space, describe_study(data, space))
    if spec.dataset.augmentation.plain_share is None and study.has_results_from_before(PLAIN_SHARE_KEY):
        with quiet():
            return _open_study(load_spec(spec, [f"{PLAIN_SHARE_KEY}=0"], task="tune"), folder)
    return study


def _run(study: SharedStudy, trial: optuna.Trial, answers: Answers) -> None:
    values = study.space.values(trial.params)
    logger.info("\nTrial %d: %s", trial.number, "  ".join(f"{key}={label(value)}" for key, value in values.items()))
    folder = study.path.with_name(f"trial_{trial.number:03}")
    spec = with_values(study.space.spec, values | {"train.results_dir": folder})
    try:
        figures, pruned = run_trial(spec, answers, partial(study.is_weak, trial))
    except (DivergenceError, MemoryShortageError, SetupError) as error:
        reason = _why_it_failed(study, error)
        study.fail(trial, reason)
        warn(f"Trial {trial.number} failed. {reason}")
        return
    study.finish(trial, figures, pruned)
    ending = "was pruned" if pruned else "finished"
    logger.info("Trial %d %s: new-class AP %.1f, worst drop %.1f.", trial.number, ending, figures.new_ap, figures.drop)


def _why_it_failed(study: SharedStudy, error: DinoExtendError) -> str:
    """Raises unless the trial's own values are to blame. Were those tried again, no rerun could get past them."""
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
            best_spec = with_values(spec, best.values | {"results_dir": folder / f"best_{best.number:03}"})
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
