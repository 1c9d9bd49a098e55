"""From a spec to a checkpoint and images that agree on their classes."""

from dino_extend.prepare.evaluation import EvaluationData, prepare_evaluation
from dino_extend.prepare.report import Report
from dino_extend.prepare.training import Experiment, prepare_training

__all__ = ["EvaluationData", "Experiment", "Report", "prepare_evaluation", "prepare_training"]
