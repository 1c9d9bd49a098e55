"""The conditional search space."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from optuna import Trial

from dino_extend.errors import DinoExtendError
from dino_extend.messages import notice
from dino_extend.spec import Spec
from dino_extend.spec.conditions import CONDITIONS, applies, conditions_of
from dino_extend.spec.tune import Range
from dino_extend.spec.values import IMPLIED, value_of
from dino_extend.tuning.dimensions import Dimension, Entry, build_dimension, key_problem
from dino_extend.tuning.settings import given_values, read

RATE_SPREAD = 5  # the default space tries rates this many times above and below the spec's
_DECIDING = {condition.key for conditions in CONDITIONS.values() for condition in conditions}

Point = dict[str, Any]  # Optuna's parameters, by key


class Space:
    """`tune.space`, or the default one. Raises with every problem in it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._given = given_values(spec)
        written = _build(spec, spec.tune.space or default_entries(spec))
        self.dimensions = {one.key: one for one in sorted(written, key=lambda one: _depth(one.key))}
        for key in [key for key in self.dimensions if not self._can_apply(key)]:
            del self.dimensions[key]
            needs = " and ".join(map(str, conditions_of(key)))
            notice(f"tune.space: {key} is never sampled, since it applies only when {needs}.")
        if not self.dimensions:
            raise DinoExtendError("tune.space has no key that takes effect in this spec. Add one, or remove the space.")

    def sample(self, trial: Trial) -> Point:
        """A key is sampled only if it applies, given the keys that were sampled before it."""
        point: Point = {}
        for key, dimension in self.dimensions.items():
            if applies(self._given | self.values(point), key):
                point[key] = dimension.suggest(trial)
        return point

    def values(self, point: Point) -> dict[str, Any]:
        return {key: dimension.value(point[key]) for key, dimension in self.dimensions.items() if key in point}

    def own_point(self) -> Point:
        """The spec's own values, where they lie in the space."""
        tree = self.spec.model_dump()
        own = {key: value_of(self.spec, key) if key in IMPLIED else read(tree, key) for key in self.dimensions}
        point = {key: self.dimensions[key].parameter(value) for key, value in own.items()}
        return {key: parameter for key, parameter in point.items() if parameter is not None}

    def describe(self) -> dict[str, list[Any]]:
        return {key: dimension.describe() for key, dimension in self.dimensions.items()}

    def _can_apply(self, key: str) -> bool:
        deciding = {name: one.examples() for name, one in self.dimensions.items() if name in _DECIDING}
        cases = (dict(zip(deciding, values, strict=True)) for values in product(*deciding.values()))
        return any(applies(self._given | case, key) for case in cases)


def default_entries(spec: Spec) -> dict[str, Entry]:
    entries: dict[str, Entry] = {
        f"train.optim.{name}": Range(low=rate / RATE_SPREAD, high=rate * RATE_SPREAD, log=True)
        for name, rate in _free_rates(spec).items()
    }
    entries["train.optim.weight_decay"] = Range(low=1e-5, high=1e-1, log=True)
    entries["train.optim.lr_scheduler"] = [
        "StepLR" if spec.train.optim.lr_scheduler == "StepLR" else "MultiStep",
        "Cosine",
    ]
    entries["train.retention.old_weight_share"] = Range(low=0, high=0.4, step=0.05)
    return {key: entry for key, entry in entries.items() if applies(spec, key)}


def _free_rates(spec: Spec) -> dict[str, float]:
    """Those that decide how fast some weights learn. One that is unset follows `lr`."""
    rates = spec.train.optim.model_dump(include={"lr", "lr_backbone", "lr_class_heads", "lr_branch"})
    if "backbone" in spec.train.freeze:
        del rates["lr_backbone"]
    if spec.train.retention.mode == "exact" and None not in (rates["lr_class_heads"], rates["lr_branch"]):
        del rates["lr"]
    return {name: rate for name, rate in rates.items() if rate}


def _build(spec: Spec, entries: Mapping[str, Entry]) -> list[Dimension]:
    problems = {key: problem for key in entries if (problem := key_problem(spec, key, entries))}
    known, dimensions = {key: entry for key, entry in entries.items() if key not in problems}, []
    for key in known:
        try:
            dimensions.append(build_dimension(spec, key, known))
        except DinoExtendError as error:
            problems[key] = str(error)
    if problems:
        heading = f"tune.space in {spec.path or 'the spec'} cannot be searched:"
        raise DinoExtendError("\n".join([heading, *(f"  - {key} {problem}" for key, problem in problems.items())]))
    return dimensions


def _depth(key: str) -> int:
    """The length of the longest chain of conditions that leads to `key`."""
    return max((1 + _depth(condition.key) for condition in conditions_of(key)), default=0)
