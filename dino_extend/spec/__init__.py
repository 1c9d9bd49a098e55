"""The one typed experiment spec, with TAO's keys. Nothing here imports PyTorch."""

from dino_extend.spec.dataset import AugmentationSpec, DataSource
from dino_extend.spec.experiment import Spec
from dino_extend.spec.loading import SpecSource, load_spec
from dino_extend.spec.model import ModelSpec
from dino_extend.spec.train import TrainSpec

__all__ = ["AugmentationSpec", "DataSource", "ModelSpec", "Spec", "SpecSource", "TrainSpec", "load_spec"]
