"""What `add` returns and prints."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill

from dino_extend.core.display import Displayed, Figure, Table
from dino_extend.core.files import shortest
from dino_extend.core.findings import counted
from dino_extend.evaluation.class_change import INTERVAL_TITLE, interval_text
from dino_extend.evaluation.comparison import Comparison
from dino_extend.evaluation.cost import Cost
from dino_extend.evaluation.learning import Outcome
from dino_extend.evaluation.metrics import points
from dino_extend.evaluation.report import gains_and_losses

_MORE_LABELS = "Label more images, and run `add` again with them and the same output folder."
_FIRST_LABELS = "Label five images a class, and run `add` again with them and the same output folder."


@dataclass(frozen=True)
class AddResult(Displayed):
    weights: Path | None  # the model with its new classes. This and the spec are None for a function
    add_ons: tuple[Path, ...]  # that of the classes with only a name, then those that trained
    report: Path
    spec: Path | None
    comparison: Comparison | None  # None if nothing could be measured
    cost: Cost
    failures: tuple[str, ...]  # why `ok` is false
    _found: str = field(repr=False)
    _data: tuple[str, ...] = field(repr=False)
    _advice: str = field(default="", repr=False)

    @property
    def add_on(self) -> Path:
        return self.add_ons[-1]

    @property
    def ok(self) -> bool:
        """False if a class was not learnt."""
        return not self.failures

    def _paragraphs(self) -> list[object]:
        files = {"Model": (self.weights,), "Add-on": self.add_ons, "Report": (self.report,), "Spec": (self.spec,)}
        listed = {title: [shortest(path) for path in paths if path] for title, paths in files.items()}
        lines = [f"{title}: {', '.join(paths)}" for title, paths in listed.items() if paths]
        command = f"model = dino_extend.load(FUNCTION, classes=CLASSES, add_ons={listed['Add-on']})"
        if self.weights and self._data:
            command = shlex.join(["dino-extend", "review", *map(shortest, (self.weights, *map(Path, self._data)))])
        elif self.weights:
            command = shlex.join(["dino-extend", "inference", shortest(self.weights), "IMAGES"])
        return [
            fill(self._found, 100),
            self._accuracy(),
            "\n".join([*self._verdicts(), str(self.cost)]),
            "\n".join([*lines, *filter(None, [self._advice]), f"Next: {command}"]),
        ]

    def _accuracy(self) -> Table | None:
        if (comparison := self.comparison) is None:
            return None
        rows = [
            (
                one.name,
                points(one.after.ap),
                interval_text(comparison.intervals.per_class.get(one.class_id), False),
                one.after.boxes,
            )
            for one in comparison.new
            if one.after.ap is not None
        ]
        images = counted(len(comparison.images), "image")
        boxes = f"Boxes in {images}, " + ("cross-validated" if comparison.folds else "held out")
        return Table(("Class", "AP", INTERVAL_TITLE, boxes), rows).shortened("The report has every class.")

    def _verdicts(self) -> list[str]:
        comparison = self.comparison
        if comparison is None or comparison.learning is None:
            step = _MORE_LABELS if self._data else _FIRST_LABELS
            return [f"New classes: not verified. {step}", "Old classes: kept, with identical outputs."]
        learning, verdict = comparison.learning, comparison.verdict
        kept = "Old classes: kept, with identical outputs." if comparison.old_outputs_identical else str(verdict or "")
        advice = [_MORE_LABELS] * (learning.status in (Outcome.NOT_LEARNT, Outcome.NOT_VERIFIED))
        advice += [learning.advice] * (learning.status is Outcome.WORSE)
        notes = [*learning.reasons, *advice, "" if comparison.folds else comparison.leak_note, self._double_labels()]
        return [f"{learning.headline}.", *(f"  {note}" for note in notes if note), kept]

    def _double_labels(self) -> str:
        if not (pairs := self.comparison.double_labels if self.comparison else []):
            return ""
        options = [word for each in pairs for word in ("--replace-label", f"{each.name}={','.join(each.also)}")]
        overrides = [f"model.class_replaces={json.dumps({each.name: list(each.also) for each in pairs})}"]
        command = f"run `add` again with overrides={overrides}"
        if self.weights:
            command = shlex.join(["dino-extend", "remap", shortest(self.weights), *options])
        return "\n  ".join([*map(str, pairs), f"To keep only the new label: {command}"])

    def _figures(self) -> list[Figure]:
        return gains_and_losses(self.comparison) if self.comparison else []
