"""One strategy per `train.retention.mode`. It owns everything that differs between the modes."""

from dino_extend.retention.strategy.base import Retention, TrainingTargets
from dino_extend.retention.strategy.distill import Distill
from dino_extend.retention.strategy.exact import Exact

__all__ = ["STRATEGIES", "Distill", "Exact", "Retention", "TrainingTargets"]

STRATEGIES = {strategy.mode: strategy for strategy in (Retention, Distill, Exact)}
