"""What became of one class between two models."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from dino_extend.evaluation.agreement import Agreement
from dino_extend.evaluation.bootstrap import CONFIDENCE, Interval
from dino_extend.evaluation.metrics import ClassScore, points
from dino_extend.evaluation.thresholds import suggested_threshold

INTERVAL_TITLE = f"{CONFIDENCE:.0%} interval"


@dataclass(frozen=True)
class ClassChange:
    class_id: int
    status: Literal["old", "new", "removed"]
    before: ClassScore  # a new class has no metrics here, unless its add-on trained on
    after: ClassScore
    agreement: Agreement | None  # only where AP cannot be measured

    @property
    def name(self) -> str:
        return self.after.name

    @property
    def drop(self) -> float | None:
        """Points lost, of AP or else of agreement; negative for a gain; None if neither can be measured."""
        if self.before.ap is not None and self.after.ap is not None:
            return 100 * (self.before.ap - self.after.ap)
        if self.status == "removed":
            return 100.0
        return None if self.agreement is None else 100 - 100 * self.agreement.share

    @property
    def loss_unit(self) -> str:
        """What `drop` counts."""
        if self.before.ap is not None:
            return "points of AP"
        return "points, since the class is gone" if self.status == "removed" else "points of agreement"

    @cached_property
    def threshold(self) -> float | None:
        """None without enough evidence."""
        suggested = self.after.matches and suggested_threshold(self.after.matches)
        return round(suggested, 4) if suggested else None

    @property
    def precision_and_recall(self) -> tuple[float, float]:
        """At its threshold, which it must have, and an IoU of 0.5."""
        matches = self.after.matches
        assert matches and self.threshold
        hits = matches.hits[0, (matches.scores >= self.threshold) & ~matches.ignored[0]]
        return hits.sum() / max(len(hits), 1), hits.sum() / self.after.boxes

    def cells(self, interval: Interval | None = None) -> list[str]:
        """Its row of the table."""
        change = "" if self.drop is None or self.after.ap is None else signed(-self.drop)
        threshold = "" if self.threshold is None else f"{self.threshold:.3f}"
        before = "" if self.status == "new" and self.before.ap is None else points(self.before.ap)
        after, spread = points(self.after.ap), interval_text(interval, is_change=self.status != "new")
        return [self.name, self.status, str(self.after.boxes), before, after, change, spread, threshold]

    def to_json(self) -> dict[str, Any]:
        return {
            "row": self.class_id,
            "name": self.name,
            "status": self.status,
            "boxes": self.after.boxes,
            "before": {"AP": self.before.ap, "AP50": self.before.ap50},
            "after": {"AP": self.after.ap, "AP50": self.after.ap50},
            "agreement": self.agreement and self.agreement.to_json(),
            "drop_points": self.drop,
            "suggested_threshold": self.threshold,
        }


def signed(change: float) -> str:
    """A change in points as tables show it."""
    return f"{change:+z.1f}"


def interval_text(interval: Interval | None, is_change: bool = True) -> str:
    """A new class's interval is of its AP, so it has no signs."""
    if interval is None:
        return ""
    return str(interval) if is_change else f"{interval.low:.1f} to {interval.high:.1f}"
