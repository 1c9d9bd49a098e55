"""Chooses the next point to try."""

from collections.abc import Sequence

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from dino_extend.errors import DinoExtendError
from dino_extend.tuning.records import WORST_SCORE, TrialRecord
from dino_extend.tuning.settings import with_values
from dino_extend.tuning.space import Point, Space

RANDOM_TRIALS = 6  # before the sampler learns from results
DRAWS = 1000  # with nothing new in so many, the space counts as used up


def propose(space: Space, history: Sequence[tuple[FrozenTrial, TrialRecord]]) -> Point | None:
    """A point that the spec accepts and no trial has had, or None if there is none. The first is the spec's own.

    Draws are made in a study in memory, so that those which are rejected leave no trace. Its scores follow today's
    `tune.max_drop`, and its seed the number of trials, so neither another worker nor a rerun repeats a sequence.
    """
    spec = space.spec
    seed = None if spec.train.seed < 0 else (spec.train.seed + len(history)) % 2**32
    sampler = TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
    draws = optuna.create_study(direction="maximize", sampler=sampler)
    draws.add_trials([_lesson(trial, record, spec.tune.max_drop) for trial, record in history if record.counts])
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


def _lesson(trial: FrozenTrial, record: TrialRecord, max_drop: float) -> FrozenTrial:
    """The sampler keeps away from points that are running, and from those that failed."""
    if record.status == "running":
        return create_trial(state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions)
    score = record.figures.score(max_drop) if record.figures else WORST_SCORE
    return create_trial(value=score, params=trial.params, distributions=trial.distributions)


def _is_accepted(space: Space, values: dict[str, object]) -> bool:
    """Values that are each allowed may not be so together, as a crop's least side above its greatest."""
    try:
        with_values(space.spec, values)
    except DinoExtendError:
        return False
    return True
