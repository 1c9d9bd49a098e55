"""What is known of each trial, how trials are ranked, and the table of them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dino_extend.core.display import Table
from dino_extend.tuning.settings import label

Status = Literal["running", "finished", "pruned", "failed", "interrupted", "killed"]
WORST_SCORE = -101.0  # below that of a trial that forgot everything


@dataclass(frozen=True)
class TrialMetrics:
    """One validation, in points from 0 to 100."""

    epochs: int
    new_ap: float
    drop: float  # of the old class that lost most

    def score(self, max_drop: float) -> float:
        """New-class AP within the limit. Beyond it, the excess as a negative number, which leads the search back."""
        return self.new_ap if self.drop <= max_drop else max_drop - self.drop


@dataclass(frozen=True)
class TrialRecord:
    number: int
    status: Status
    values: dict[str, Any]  # the searched keys that applied
    figures: TrialMetrics | None = None  # the metrics of its last validation
    failure: str = ""

    @property
    def counts(self) -> bool:
        """Whether it counts towards `tune.num_trials`. A trial that does not is run again."""
        return self.status not in ("interrupted", "killed")


def ranked(records: Sequence[TrialRecord], max_drop: float) -> list[TrialRecord]:
    """Finished trials from best to worst, then the others. Ties go to less forgetting, then to the earlier."""

    def rank(record: TrialRecord) -> tuple[float, ...]:
        if record.status != "finished" or record.figures is None:
            return (-WORST_SCORE, 0, record.number)
        return (-record.figures.score(max_drop), record.figures.drop, record.number)

    return sorted(records, key=rank)


def winner(records: Sequence[TrialRecord], max_drop: float) -> TrialRecord | None:
    return next((record for record in ranked(records, max_drop) if _verdict(record, max_drop) == "finished"), None)


def as_table(records: Sequence[TrialRecord], max_drop: float) -> Table:
    searched = _searched(records)
    names = [key.rpartition(".")[2] for key in searched]
    headers = [name if names.count(name) == 1 else key for name, key in zip(names, searched, strict=True)]
    rows = [
        [
            *(record.number, _verdict(record, max_drop), *_metric_cells(record, 1)),
            *(_short(record.values[key]) if key in record.values else "" for key in searched),
        ]
        for record in records
    ]
    return Table(["Trial", "Status", "Epochs", "New AP", "Worst drop", *headers], rows)


def as_csv(records: Sequence[TrialRecord], max_drop: float) -> str:
    page, searched = io.StringIO(), _searched(records)
    writer = csv.writer(page, lineterminator="\n")
    writer.writerow(["trial", "status", "epochs", "new_ap", "worst_drop", *searched, "failure"])
    for record in records:
        values = (label(record.values[key]) if key in record.values else "" for key in searched)
        writer.writerow([record.number, _verdict(record, max_drop), *_metric_cells(record, 3), *values, record.failure])
    return page.getvalue()


def _searched(records: Sequence[TrialRecord]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record.values))


def _verdict(record: TrialRecord, max_drop: float) -> str:
    forgot = record.status == "finished" and record.figures and record.figures.drop > max_drop
    return "forgot too much" if forgot else record.status


def _metric_cells(record: TrialRecord, decimals: int) -> list[str]:
    if (metrics := record.figures) is None:
        return ["", "", ""]
    return [str(metrics.epochs), f"{metrics.new_ap:.{decimals}f}", f"{metrics.drop:.{decimals}f}"]


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else label(value)
