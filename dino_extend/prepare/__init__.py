"""From a spec to a checkpoint and images that agree on their classes."""

from typing import TYPE_CHECKING, Any

from dino_extend.core.errors import import_member

if TYPE_CHECKING:
    from dino_extend.prepare.evaluation import EvaluationData, prepare_evaluation
    from dino_extend.prepare.report import Report
    from dino_extend.prepare.training import Experiment, prepare_training

__all__ = ["EvaluationData", "Experiment", "Report", "prepare_evaluation", "prepare_training"]

_MODULES = {
    "EvaluationData": "evaluation",
    "prepare_evaluation": "evaluation",
    "Report": "report",
    "Experiment": "training",
    "prepare_training": "training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: `inspect` and `remap` need only `stored_size`, and the rest takes seconds to load.
    return import_member(__name__, _MODULES, name)
