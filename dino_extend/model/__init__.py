"""DINO as plain modules, which know nothing of specs, files or Lightning."""

from dino_extend.model.architecture import Architecture
from dino_extend.model.detector import Detector, DetectorOutput

__all__ = ["Architecture", "Detector", "DetectorOutput"]
