"""Every decision of a run, resolved once from the spec, the checkpoint and the data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from dino_extend.core.display import logger
from dino_extend.core.findings import Findings
from dino_extend.prepare.evidence import training_device
from dino_extend.prepare.input_size import open_size_values
from dino_extend.prepare.report import raise_on_errors
from dino_extend.prepare.training import Experiment, prepare_training
from dino_extend.retention.auto import confirmed
from dino_extend.retention.disk_cache import Cache
from dino_extend.retention.strategy import STRATEGIES, Distill
from dino_extend.retention.teacher import Teacher
from dino_extend.spec import Spec
from dino_extend.spec.migration import MODE_KEY, UNGROUPED, pin, undecided_values
from dino_extend.spec.values import applies, as_typed

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Plan:
    spec: Spec  # with `values` in it
    values: dict[str, Any]  # by key, for what the given spec left open. A resumed run keeps them
    experiment: Experiment
    reason: str  # for the mode; empty if it was named, or is a stored run's
    defaults: dict[str, Any]  # those of `values` that replace TAO's defaults for this model

    def __str__(self) -> str:
        experiment, listed = self.experiment, ", ".join(f"{key}={as_typed(one)}" for key, one in self.defaults.items())
        mode = f"Plan: mode {experiment.retention.mode}" + (f", as {self.reason}" if self.reason else "")
        what = experiment.retention.describe(experiment.training_size, experiment.preprocessing)
        return f"{mode}. {what}" + (f" Defaults: {listed}." if listed else "")

    def to_json(self) -> dict[str, Any]:
        experiment, retention = self.experiment, self.experiment.retention
        ids = {"new": retention.new_ids, "continued": retention.continued_ids, "old": retention.old_ids}
        return {
            "format_version": FORMAT_VERSION,
            "summary": str(self),
            "mode": retention.mode,
            **{f"{kind}_classes": [experiment.classes[class_id] for class_id in each] for kind, each in ids.items()},
            "input_size": experiment.preprocessing.size_json(),
            "training_size": experiment.training_size.size_json(),
            "values": self.values,
        }


def make_plan(given: Spec, stored: Mapping[str, Any], cache: Cache) -> Plan:
    """`stored` has the values of the run that this one resumes. Raises with every problem that validation finds."""
    spec = pin(given, stored, "train")
    experiment = prepare_training(spec, as_released=UNGROUPED in stored)
    logger.info("%s", experiment.report.without_errors())
    experiment.report.raise_on_errors()

    start, retention, choice = experiment.checkpoint, experiment.retention, experiment.choice
    sizes = open_size_values(experiment, spec, is_resumed=MODE_KEY in stored)
    spec = pin(spec, sizes, "train")
    experiment = replace(experiment, training_size=spec.preprocessing(experiment.training_size))
    if choice.needs_evidence:
        teacher = Teacher(start, spec, experiment.preprocessing, training_device(spec.train), cache)
        choice = confirmed(choice, cast(Distill, retention), teacher)
    spec = pin(spec, {MODE_KEY: choice.mode}, "train")
    retention = STRATEGIES[choice.mode](
        spec, start, retention.classes, retention.images, retention.is_replay, UNGROUPED in stored
    )
    wanted = {**retention.defaults(), **({} if MODE_KEY in stored else retention.schedule())}
    defaults = {key: value for key, value in undecided_values(spec, wanted).items() if applies(spec, key)}
    spec, findings = pin(spec, defaults, "train"), Findings()
    retention = replace(retention, spec=spec)
    retention.check_spec(findings)
    raise_on_errors(findings)
    values = undecided_values(given, {**stored, **sizes, MODE_KEY: choice.mode, **defaults})
    values |= {UNGROUPED: True} if UNGROUPED in stored else {}
    return Plan(spec, values, replace(experiment, retention=retention), choice.reason, defaults)
