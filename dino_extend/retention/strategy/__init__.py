"""One strategy per `train.retention.mode`. It owns everything that differs between the modes."""

from dino_extend.retention.strategy.auto import Auto
from dino_extend.retention.strategy.base import Retention, TrainingTargets
from dino_extend.retention.strategy.distill import Distill
from dino_extend.retention.strategy.exact import INFERENCE_COSTS, Exact
from dino_extend.spec import Spec

__all__ = ["INFERENCE_COSTS", "Auto", "Distill", "Exact", "Retention", "TrainingTargets", "strategy_of"]

_STRATEGIES: dict[str, type[Retention]] = {"off": Retention, "distill": Distill, "exact": Exact, "auto": Auto}


def strategy_of(spec: Spec) -> type[Retention]:
    return _STRATEGIES[spec.train.retention.mode]
