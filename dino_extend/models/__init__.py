"""Detectors and their add-ons, as plain modules that know nothing of checkpoints or Lightning."""

from dino_extend.models.protocol import Detector, Predictor

__all__ = ["Detector", "Predictor"]
