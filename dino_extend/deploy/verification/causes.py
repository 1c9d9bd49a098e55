"""What the experiments find."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dino_extend.deploy.verification.gap import Gap

Kind = Literal["graph", "precision", "class order", "preprocessing", "postprocessing"]

MINOR_SHARE = 0.25  # of the greatest harm; less is likely to be the sample's noise...
PLAIN_HARM = 0.15  # ...unless it is this much


@dataclass(frozen=True)
class Cause:
    kind: Kind
    factor: str | None  # such as "BGR"
    problem: str
    fix: str
    fatal: bool = False  # wrong whatever these pictures show

    @property
    def title(self) -> str:
        return f"{self.kind} ({self.factor})" if self.factor else self.kind

    def __str__(self) -> str:
        return f"{self.title}: {self.problem} {self.fix}"


@dataclass(frozen=True)
class Trial:
    """What one suspect costs, with everything else right."""

    cause: Cause
    gap: Gap

    @property
    def pictures(self) -> int:
        return len(self.gap.differences)


def blame(trials: Sequence[Trial], tolerance: float, *, at_least_one: bool) -> list[Cause]:
    """The suspects that pass the tolerance alone, worst first. If none does, they did it together."""
    ranked = sorted(trials, key=lambda trial: -trial.gap.harm)
    notable = [trial for trial in ranked if trial.gap.harm >= min(PLAIN_HARM, MINOR_SHARE * ranked[0].gap.harm)]
    guilty = [trial for trial in notable if not trial.gap.within(tolerance)]
    return [trial.cause for trial in guilty or (notable if at_least_one else [])]
