"""The `tune` section."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dino_extend.spec.base import AbsolutePath, Section


class Range(BaseModel):
    """Numbers from `low` to `high`, both included."""

    # Not a Section: its keys sit under the names of other keys, which are not fixed.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    low: float
    """The smallest value."""
    high: float
    """The largest value."""
    log: bool = False
    """Sample each order of magnitude equally often."""
    step: PositiveFloat | None = None
    """Take only `low`, `low + step` and so on."""
    integer: bool = False
    """Take only whole numbers. A key that holds one always does."""

    @model_validator(mode="after")
    def _can_be_sampled(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low <= 0:
            raise ValueError(f"low ({self.low:g}) must be above 0 on a log scale")
        if self.log and self.step:
            raise ValueError("log and step exclude each other, so remove one")
        return self


class TuneSpec(Section):
    """What `tune` does."""

    results_dir: AbsolutePath | None = None
    """The study's folder. Unset: `<results_dir>/tune`."""
    num_trials: PositiveInt = 20
    """Trials in the study, over all reruns and workers."""
    max_drop: NonNegativeFloat = 2.0
    """The most points that any old class may lose in the winning trial."""
    prune: bool = True
    """End a trial at a validation where it is behind the median of earlier trials."""
    space: dict[str, list[Any] | Range] = Field(default={})
    """By dotted key, a list of choices or a range such as `{low: 1e-5, high: 1e-3, log: true}`. Unset: the rates,
    weight decay, the schedule and the share of the starting weights."""

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_key(cls, space: Any) -> Any:
        """Keys may be nested or dotted, and an override may change one bound or, with null, remove a key."""
        if not isinstance(space, Mapping):
            return space
        entries: dict[str, Any] = {}
        for key, value in _leaves(space):
            outer, _, name = key.rpartition(".")
            if name in Range.model_fields and outer:
                earlier = entries.get(outer)
                entries[outer] = (earlier if isinstance(earlier, dict) else {}) | {name: value}
            else:
                entries[key] = value
        return {key: _choices_or_range(key, entry) for key, entry in entries.items() if entry is not None}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _choices_or_range(key: str, entry: Any) -> list[Any] | Range:
    if isinstance(entry, Range):
        return entry
    if isinstance(entry, dict):
        return _range(key, entry)
    if isinstance(entry, str):
        entry = [choice.strip() for choice in entry.split(",") if choice.strip()]
    if entry in ([], ()):
        raise ValueError(f"{key} has no choices. List some, or remove the key")
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _range(key: str, entry: dict[str, Any]) -> Range:
    try:
        return Range.model_validate(entry)
    except ValidationError as error:
        problem = error.errors()[0]
        if problem["type"] == "value_error":
            raise ValueError(f"{key}: {problem['ctx']['error']}") from None
        name = problem["loc"][0]
        found = f"needs {name}" if problem["type"] == "missing" else f"cannot have {name}: {problem['input']}"
        raise ValueError(f"the range of {key} {found}. Write one as {{low: 0.1, high: 0.5}}") from None
