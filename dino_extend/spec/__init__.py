"""The one typed experiment spec, with TAO's keys. Nothing here imports PyTorch."""

from typing import TYPE_CHECKING, Any

from dino_extend.core.errors import import_member

if TYPE_CHECKING:
    from dino_extend.spec.dataset import AugmentationSpec, DataSource
    from dino_extend.spec.experiment import Spec
    from dino_extend.spec.loading import SpecSource, load_spec
    from dino_extend.spec.model import ModelSpec
    from dino_extend.spec.train import TrainSpec

__all__ = ["AugmentationSpec", "DataSource", "ModelSpec", "Spec", "SpecSource", "TrainSpec", "load_spec"]

_MODULES = {
    "AugmentationSpec": "dataset",
    "DataSource": "dataset",
    "ModelSpec": "model",
    "Spec": "experiment",
    "SpecSource": "loading",
    "TrainSpec": "train",
    "load_spec": "loading",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: `inspect` and `remap` read no spec, and need only the model's section.
    return import_member(__name__, _MODULES, name)
