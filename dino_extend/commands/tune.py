"""`dino-extend tune`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from dino_extend.checkpoint.add_on_file import AddOnsSource, as_paths
from dino_extend.core.display import Displayed
from dino_extend.core.errors import require
from dino_extend.core.progress import working
from dino_extend.spec import SpecSource, load_spec
from dino_extend.spec.overrides import with_paths
from dino_extend.tuning.records import TrialRecord, as_table, ranked, winner

SHOWN_TRIALS = 10


@dataclass(frozen=True)
class TuneResult(Displayed):
    trials: list[TrialRecord]
    best: TrialRecord | None  # this and the next are None if no trial finished within the limit on forgetting
    best_spec: Path | None
    table: Path
    max_drop: float
    num_trials: int

    @property
    def ok(self) -> bool:
        return self.best is not None

    def _paragraphs(self) -> list[object]:
        leaders = ranked(self.trials, self.max_drop)[:SHOWN_TRIALS]
        lines = [self._progress(), self._verdict(), f"All trials: {self.table}"]
        return [as_table(leaders, self.max_drop), "\n".join(lines)]

    def _progress(self) -> str:
        counts = Counter(trial.status for trial in self.trials if trial.counts)
        text = f"Trials: {', '.join(f'{count} {status}' for status, count in counts.items()) or 'none'}."
        if counts.total() < self.num_trials:
            text += " The space has no other point to try."
        if counts["running"]:
            text += " If the worker of a running trial was killed, a rerun two minutes later takes it over."
        return text

    def _verdict(self) -> str:
        if self.best and self.best.figures:
            return (
                f"Trial {self.best.number} is best: new-class AP {self.best.figures.new_ap:.1f}, and no old class lost "
                f"over {self.max_drop:g} points.\nTrain it with: dino-extend train -e {quote(str(self.best_spec))}"
            )
        if drops := [trial.figures.drop for trial in self.trials if trial.status == "finished" and trial.figures]:
            return (
                f"No trial is within tune.max_drop ({self.max_drop:g} points): the closest lost {min(drops):.2f}. "
                "There is no best spec. Raise that limit or tune.num_trials, or use train.retention.mode=exact."
            )
        failures = dict.fromkeys(trial.failure for trial in self.trials if trial.failure)
        advice = f" Why trials failed: {' '.join(failures)} Lower the learning rate or batch size." if failures else ""
        return f"No trial has finished, so there is no best spec.{advice}"


@working("Tuning")
def tune(spec: SpecSource, overrides: Sequence[str] = (), *, add_ons: AddOnsSource = ()) -> TuneResult:
    """Search `tune.space` for the best new-class AP that costs no old class more than `tune.max_drop` points.

    Writes to `<results_dir>/tune/`. A rerun resumes the study there, and several processes may share it.

    Args:
        spec: A YAML file, a mapping with the same keys, or a loaded spec.
        overrides: `key=value` changes, as on the command line.
        add_ons: Add-on files for the starting model. Replaces `train.add_ons`.

    Returns:
        The `.trials` and the `.best` of them, and the paths `.best_spec` and `.table`. If no trial finished within
        the limit, `.ok` is false and there is no best.
    """
    loaded = load_spec(spec, with_paths(overrides, "train.add_ons", as_paths(add_ons)), task="tune")
    require("optuna")
    from dino_extend.tuning.search import BEST_SPEC, TABLE, search

    trials, folder, settings = search(loaded), loaded.task_dir("tune"), loaded.tune
    best = winner(trials, settings.max_drop)
    best_spec = folder / BEST_SPEC if best else None
    return TuneResult(trials, best, best_spec, folder / TABLE, settings.max_drop, settings.num_trials)
