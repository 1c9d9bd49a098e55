"""The study in its SQLite file, as one of several workers sees it."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.migration import MODE_KEY, UNGROUPED, former_values
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.identity import describe_run
from dino_extend.tuning.records import WORST_SCORE, Status, TrialMetrics, TrialRecord
from dino_extend.tuning.settings import SETTINGS, label, read, with_values
from dino_extend.tuning.space import Point, Space

FORMAT_VERSION = 2  # 1 did not group images

RANDOM_TRIALS = 6  # before the sampler learns from results
DRAWS = 1000  # after this many draws with no new point, the space is exhausted

DATABASE, LOCK = "study.db", "study.lock"
NAME = "dino_extend"  # of the study, and of the user attribute that describes it
HEARTBEAT_SECONDS = 20
GRACE_SECONDS = 120  # without a heartbeat, after which a trial's worker counts as killed
BUSY_SECONDS = 60  # how long to wait for another worker's write
UNPRUNED_TRIALS = 3
FIRST_PRUNED_EPOCH = 2  # after one epoch, a new class's AP is mostly noise
_STATUSES: dict[TrialState, Status] = {
    TrialState.RUNNING: "running",
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.WAITING: "interrupted",
}


def describe_study(data: DinoDataModule, space: Space) -> dict[str, Any]:
    run, tree = describe_run(data, processes=1), data.spec.model_dump()
    inputs = {name: run["experiment"][name] for name in ("starting model", "backbone", "classes", "training data")}
    settings = {key: label(read(tree, key)) for key in SETTINGS if key not in space.dimensions}
    return {
        "format_version": FORMAT_VERSION,
        "inputs": inputs | {"validation data": run["validation"]},
        "former_inputs": run["former"],  # what an earlier release stored for the same inputs
        "space": space.describe(),
        "pinned": {key: value for key, value in data.plan.values.items() if key not in space.dimensions},
        "settings": settings | {key: label(value) for key, value in data.plan.values.items() if key in settings},
    }


def difference(stored: dict[str, Any] | None, ours: dict[str, Any]) -> str | None:
    """How the stored study differs, as the rest of a sentence about it."""
    if stored is None:
        return "was not made by dino-extend"
    if stored["format_version"] > FORMAT_VERSION:
        return "was made by a later version of dino-extend"
    then, now, former = stored["inputs"], ours["inputs"], ours.get("former_inputs", {})
    if inputs := [name for name in now if then.get(name) not in (now[name], former.get(name, now[name]))]:
        return f"differs from this spec in its {' and '.join(inputs)}"
    then, now = stored["space"], ours["space"]
    if searched := [key for key in then | now if then.get(key) != now.get(key)]:
        return f"searches another space: it differs in {', '.join(searched)}"
    then, now = stored["settings"], ours["settings"]
    # A key that only one side knows came with another version of dino-extend.
    changed = [key for key in now if then.get(key, now[key]) != now[key]]
    changes = [f"{key} was {then[key]} and is now {now[key]}" for key in changed]
    return f"was run with other settings: {'; '.join(changes)}" if changes else None


def propose(space: Space, history: Sequence[tuple[FrozenTrial, TrialRecord]]) -> Point | None:
    """A point that the spec accepts and no trial has had, or None if there is none. The first is the spec's own.

    Draws are made in a study in memory, so that those which are rejected leave no trace. Its scores follow the current
    `tune.max_drop`, and its seed the number of trials, so neither another worker nor a rerun repeats a sequence.
    """
    spec = space.spec
    seed = None if spec.train.seed < 0 else (spec.train.seed + len(history)) % 2**32
    sampler = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
    draws = optuna.create_study(direction="maximize", sampler=sampler)
    draws.add_trials([_for_sampler(trial, record, spec.tune.max_drop) for trial, record in history if record.counts])
    if not history:
        draws.enqueue_trial(space.own_point())
    taken, at_random = [record.values for _, record in history if record.counts], RandomSampler(seed)
    for _ in range(DRAWS):
        point = space.sample(draws.ask())
        if (values := space.values(point)) not in taken:
            if _is_accepted(space, values):
                return point
            taken.append(values)
        draws.sampler = at_random  # TPE would keep to its favourite
    return None


def _for_sampler(trial: FrozenTrial, record: TrialRecord, max_drop: float) -> FrozenTrial:
    """The sampler keeps away from points that are running, and from those that failed."""
    if record.status == "running":
        return create_trial(state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions)
    score = record.figures.score(max_drop) if record.figures else WORST_SCORE
    return create_trial(value=score, params=trial.params, distributions=trial.distributions)


def _is_accepted(space: Space, values: dict[str, object]) -> bool:
    """Valid values may conflict, such as a minimum crop size above the maximum."""
    try:
        with_values(space.spec, values)
    except DinoExtendError:
        return False
    return True


class SharedStudy:
    """Workers take turns at creating the study and at beginning a trial, which SQLite alone would not make them do."""

    def __init__(self, folder: Path, space: Space, description: dict[str, Any]) -> None:
        self.path, self.space, self.description = folder / DATABASE, space, description
        folder.mkdir(parents=True, exist_ok=True)
        self.turn = FileLock(folder / LOCK)
        with self.turn:
            self._storage = _open_storage(self.path)
            self._study = self._load()

    def begin_trial(self) -> optuna.Trial | None:
        """The next trial, with its point sampled. None if the study is full, or its space exhausted."""
        with self.turn:
            self._join()
            trials = self._study.trials
            history = [(trial, self._record(trial)) for trial in trials]
            if sum(record.counts for _, record in history) >= self.space.spec.tune.num_trials:
                return None
            if not any(trial.state == TrialState.WAITING for trial in trials) and not self._enqueue(history):
                return None
            trial = self._study.ask()
            self._beat(trial)
            self.space.sample(trial)
            return trial

    @contextmanager
    def running(self, trial: optuna.Trial) -> Iterator[None]:
        """Keeps up the heartbeat. If the block raises, the trial is marked to be run again."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                with suppress(StorageInternalError):  # the next beat may get through
                    self._beat(trial)

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        except UpdateFinishedTrialError:
            pass  # this worker was suspended for so long that another took the trial over
        except BaseException:
            with suppress(UpdateFinishedTrialError, StorageInternalError):
                self._end(trial, TrialState.FAIL, interrupted=True)
            raise
        finally:
            ended.set()
            heart.join()

    def is_weak(self, trial: optuna.Trial, metrics: TrialMetrics) -> bool:
        """Record a validation, and say whether the trial is behind the others."""
        trial.report(metrics.score(self.space.spec.tune.max_drop), metrics.epochs)
        return self.space.spec.tune.prune and trial.should_prune()

    def finish(self, trial: optuna.Trial, metrics: TrialMetrics, pruned: bool) -> None:
        score = None if pruned else metrics.score(self.space.spec.tune.max_drop)
        self._end(trial, TrialState.PRUNED if pruned else TrialState.COMPLETE, score, figures=asdict(metrics))

    def fail(self, trial: optuna.Trial, reason: str) -> None:
        self._end(trial, TrialState.FAIL, failure=reason)

    def records(self) -> list[TrialRecord]:
        return [self._record(trial) for trial in self._study.trials]

    def _load(self) -> optuna.Study:
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, FIRST_PRUNED_EPOCH)
        return optuna.create_study(
            storage=self._storage, study_name=NAME, direction="maximize", pruner=pruner, load_if_exists=True
        )

    def _join(self) -> None:
        """Refuse another experiment's study, unless it has no result yet, as after a mistake in the spec."""
        self._study = self._load()
        optuna.storages.fail_stale_trials(self._study)
        if not (differs := difference(_stored(self._study), self.description)):
            return
        if _has_results(self._study):
            raise DinoExtendError(
                f"The study in {self.path} {differs}. Go back to its spec, "
                "or start a new study with tune.results_dir=NAME."
            )
        optuna.delete_study(study_name=NAME, storage=self._storage)
        self._study = self._load()
        self._study.set_user_attr(NAME, self.description)

    def _enqueue(self, history: list[tuple[FrozenTrial, TrialRecord]]) -> bool:
        """Enqueue an interrupted trial's point, or else a new one."""
        for index, (trial, record) in enumerate(history):
            repeated = any(trial.params.items() <= later.params.items() for later, _ in history[index + 1 :])
            if not record.counts and not repeated:
                self._study.enqueue_trial(trial.params, {"after_kill": record.status == "killed"})
                return True
        if point := propose(self.space, history):
            self._study.enqueue_trial(point)
        return bool(point)

    def _beat(self, trial: optuna.Trial) -> None:
        study = self._storage.get_study_id_from_name(NAME)
        self._storage.record_heartbeat(self._storage.get_trial_id_from_study_id_trial_number(study, trial.number))

    def _end(self, trial: optuna.Trial, state: TrialState, score: float | None = None, **notes: Any) -> None:
        for name, value in notes.items():
            trial.set_user_attr(name, value)
        self._study.tell(trial, score, state, skip_if_finished=True)

    def _record(self, trial: FrozenTrial) -> TrialRecord:
        notes, status = trial.user_attrs, _status(trial)
        metrics = TrialMetrics(**notes["figures"]) if "figures" in notes else None
        failure = notes.get("failure", "Its worker was killed twice.") if status == "failed" else ""
        return TrialRecord(trial.number, status, self.space.values(trial.params), metrics, failure)


def pinned_values(folder: Path) -> dict[str, Any]:
    """What the results of the folder's study were measured with, for keys that a spec may leave open."""
    if not (folder / DATABASE).exists():
        return {}
    with FileLock(folder / LOCK):
        study = optuna.create_study(
            storage=_open_storage(folder / DATABASE), study_name=NAME, direction="maximize", load_if_exists=True
        )
        stored = _stored(study)
        return stored["pinned"] if stored and _has_results(study) else {}


def _open_storage(path: Path) -> optuna.storages.RDBStorage:
    # The path stays out of the URL, in which ?, % and { each mean something to one library or another.
    engine = {"creator": lambda: sqlite3.connect(path, timeout=BUSY_SECONDS), "poolclass": NullPool}
    return optuna.storages.RDBStorage(
        "sqlite://", engine, heartbeat_interval=HEARTBEAT_SECONDS, grace_period=GRACE_SECONDS
    )


def _stored(study: optuna.Study) -> dict[str, Any] | None:
    """Its description, migrated to today's form."""
    if (stored := study.user_attrs.get(NAME)) is None:
        return None
    settings = stored.get("settings", {})
    former = former_values(settings | stored.get("space", {}))
    pinned = {key: settings[key] for key in [MODE_KEY] if key in settings} | stored.get("pinned", {}) | former
    pinned |= {UNGROUPED: True} if stored["format_version"] == 1 else {}
    return stored | {"settings": settings | {key: label(value) for key, value in former.items()}, "pinned": pinned}


def _has_results(study: optuna.Study) -> bool:
    return any(_status(trial) not in ("interrupted", "killed") for trial in study.trials)


def _status(trial: FrozenTrial) -> Status:
    """A trial that was killed twice counts as failed: its values may be the cause, such as by exhausting memory."""
    notes = trial.user_attrs
    if trial.state in _STATUSES:
        return _STATUSES[trial.state]
    if "interrupted" in notes:
        return "interrupted"
    return "failed" if "failure" in notes or notes.get("after_kill") else "killed"


@contextmanager
def explained_storage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise DinoExtendError(
            f"Cannot use the study in {folder / DATABASE}: {cause}. Free some space if the disk is full, "
            "or start a new study on a local disk with tune.results_dir=NAME."
        ) from error
