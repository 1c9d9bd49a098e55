"""The conditional search space."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from optuna import Trial
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec import Spec, keys
from dino_extend.spec.target import Target
from dino_extend.spec.tasks import Range
from dino_extend.spec.values import CONDITIONS, IMPLIED, applies, conditions_of, value_of
from dino_extend.tuning.settings import given_values, label, read, setting_of, with_values

DIGITS = 6  # of a sampled number; this keeps 0.1 + 0.2 out of the best spec
Entry = list[Any] | Range
_SHOWN_BY_TENSORS = (
    *("model.num_queries", "model.num_feature_levels", "model.hidden_dim", "model.dim_feedforward"),
    *("model.enc_layers", "model.dec_layers", "model.enc_n_points", "model.dec_n_points"),
)

LR_SPREAD = 5  # the default space tries learning rates this many times above and below the spec's
_DECIDING = {condition.key for conditions in CONDITIONS.values() for condition in conditions}

Point = dict[str, Any]  # Optuna's parameters, by key


@dataclass(frozen=True)
class Dimension:
    """A parameter is what Optuna stores, a number or a choice's label. A value is what the spec gets."""

    key: str
    distribution: CategoricalDistribution | FloatDistribution | IntDistribution
    choices: dict[str, Any] = field(default_factory=dict)  # by label

    def suggest(self, trial: Trial) -> Any:
        span = self.distribution
        if isinstance(span, CategoricalDistribution):
            return trial.suggest_categorical(self.key, span.choices)
        if isinstance(span, IntDistribution):
            return trial.suggest_int(self.key, span.low, span.high, step=span.step, log=span.log)
        return trial.suggest_float(self.key, span.low, span.high, step=span.step, log=span.log)

    def value(self, parameter: Any) -> Any:
        if self.choices:
            return self.choices[parameter]
        return float(f"{parameter:.{DIGITS}g}") if isinstance(parameter, float) else parameter

    def parameter(self, value: Any) -> Any:
        """The parameter for `value`, or None if the search cannot give it."""
        span = self.distribution
        if isinstance(span, CategoricalDistribution):
            return label(value) if label(value) in self.choices else None
        if not isinstance(value, int | float) or not span.low <= value <= span.high:
            return None
        return value if not span.step or round((value - span.low) / span.step, DIGITS).is_integer() else None

    def describe(self) -> list[Any]:
        span = self.distribution
        if isinstance(span, CategoricalDistribution):
            return list(span.choices)
        return [span.low, span.high, span.log, span.step]

    def examples(self) -> list[Any]:
        """Every choice, or both ends of the range."""
        span = self.distribution
        return list(self.choices.values()) if isinstance(span, CategoricalDistribution) else [span.low, span.high]


def key_problem(spec: Spec, key: str, entries: Mapping[str, Entry]) -> str | None:
    setting = setting_of(key)
    if setting is None and keys.without_indices(key) in keys.SECTIONS:
        return "is a section, not a training setting. Name the keys in it, each with its choices or range."
    if setting is None and keys.without_indices(key) in keys.KNOWN:
        return "cannot be searched: only keys that change how the same model learns from the same data can."
    if setting is None and (outer := key.rpartition(".")[0]) and setting_of(outer):
        return f"is not a key. The range of {outer} takes {', '.join(Range.model_fields)}."
    if setting is None:
        nearest = keys.nearest_key(key)
        return "is not a key. " + (f"Did you mean {nearest}?" if nearest else "Remove it.")
    if key in _SHOWN_BY_TENSORS and spec.train.pretrained_model_path:
        return "is fixed by the starting model's tensors, so every trial would be the same. Remove it."
    if whole := next((other for other in entries if other != key and keys.is_within(key, other)), None):
        return f"is part of {whole}, which is searched too. Keep one of them."
    if setting != key and keys.can_hold(setting, Target) and read(spec.model_dump(), key) is None:
        return f"is not in the spec. Give it a value under {setting} first, where entries count from 0."
    return None


def build_dimension(spec: Spec, key: str, entries: Mapping[str, Entry]) -> Dimension:
    """Raises if the spec refuses a choice or a bound."""
    entry = entries[key]
    values = [_checked(spec, key, value, entries) for value in _written_values(key, entry)]
    if isinstance(entry, list):
        choices = {label(value): value for value in values}
        return Dimension(key, CategoricalDistribution(list(choices)), choices)
    if not _is_whole(key, entry):
        return Dimension(key, FloatDistribution(entry.low, entry.high, entry.log, entry.step))
    if not all(float(number).is_integer() for number in (entry.low, entry.high, entry.step or 1)):
        raise DinoExtendError("takes whole numbers, so low, high and step must be whole too.")
    return Dimension(key, IntDistribution(int(entry.low), int(entry.high), entry.log, int(entry.step or 1)))


def _is_whole(key: str, span: Range) -> bool:
    return span.integer or keys.can_hold(key, int)


def _written_values(key: str, entry: Entry) -> list[Any]:
    if isinstance(entry, list):
        return entry
    # As text, like all that a spec file holds: the number 1.0 would pass for true.
    return [str(int(end) if _is_whole(key, entry) else end) for end in (entry.low, entry.high)]


def _checked(spec: Spec, key: str, value: Any, entries: Mapping[str, Entry]) -> Any:
    """`value` as the spec reads it. It may be allowed only beside other searched values, as a crop's bounds are."""
    ends = [{name: _written_values(name, entry)[end] for name, entry in entries.items()} for end in (0, -1)]
    refusals = []
    for others in ({}, *ends):
        try:
            return read(with_values(spec, others | {key: value}).model_dump(), key)
        except DinoExtendError as error:
            refusals.append(str(error).splitlines()[-1].removeprefix("  - ").removeprefix(f"{key}: "))
    raise DinoExtendError(f"cannot be {label(value)}: {refusals[0]}")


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
        f"train.optim.{name}": Range(low=lr / LR_SPREAD, high=lr * LR_SPREAD, log=True)
        for name, lr in _free_lrs(spec).items()
    }
    entries["train.optim.weight_decay"] = Range(low=1e-5, high=1e-1, log=True)
    entries["train.optim.lr_scheduler"] = [
        "StepLR" if spec.train.optim.lr_scheduler == "StepLR" else "MultiStep",
        "Cosine",
    ]
    entries["train.retention.old_weight_share"] = Range(low=0, high=0.4, step=0.05)
    return {key: entry for key, entry in entries.items() if applies(spec, key)}


def _free_lrs(spec: Spec) -> dict[str, float]:
    """The learning rates that apply to some trainable weights. An unset one follows `lr`."""
    lrs = spec.train.optim.model_dump(include={"lr", "lr_backbone", "lr_class_heads", "lr_branch"})
    if "backbone" in spec.train.freeze:
        del lrs["lr_backbone"]
    if spec.train.retention.mode == "exact" and None not in (lrs["lr_class_heads"], lrs["lr_branch"]):
        del lrs["lr"]
    return {name: lr for name, lr in lrs.items() if lr}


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
