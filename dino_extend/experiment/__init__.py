"""From a spec to a checkpoint and pictures that agree on their classes."""

from dino_extend.experiment.evaluation import EvaluationData, prepare_evaluation
from dino_extend.experiment.report import Report
from dino_extend.experiment.training import Experiment, prepare_training

__all__ = ["EvaluationData", "Experiment", "Report", "prepare_evaluation", "prepare_training"]
