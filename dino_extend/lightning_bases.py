"""Base classes that the Trainers of both `pytorch_lightning` and `lightning.pytorch` accept.

The two packages are copies of one another, and each Trainer takes only subclasses of its own classes. So `lightning` is
imported whenever it is installed: the user may import it after us.
"""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from lightning_utilities.core import rank_zero
from torch import nn


def _installed_packages() -> list[ModuleType]:
    logger = rank_zero.log  # both packages write to it, and the last one imported replaces it
    try:
        import lightning.pytorch
    except Exception:  # absent, or broken in some way that need not stop those who do not use it
        return [pytorch_lightning]
    finally:
        rank_zero.log = logger
    return [pytorch_lightning, lightning.pytorch]


_PACKAGES = _installed_packages()
TRAINERS: tuple[type[pytorch_lightning.Trainer], ...] = tuple(package.Trainer for package in _PACKAGES)


class _TrainersMethod:
    """Comes from the attached Trainer's package. That Trainer would take the other's for an overridden hook."""

    def __init__(self, ours: Any, theirs: Any) -> None:
        self.ours, self.theirs = ours, theirs

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        attributes = getattr(instance, "__dict__", {})
        trainer = attributes.get("_trainer") or attributes.get("trainer")  # of a module, or of a data module
        return (self.theirs if isinstance(trainer, TRAINERS[1]) else self.ours).__get__(instance, owner)


def _base_class(name: str) -> type:
    ours, *others = (getattr(package, name) for package in _PACKAGES)
    if not others:
        return ours
    mine, theirs = (dict(inspect.getmembers_static(base, inspect.isfunction)) for base in (ours, *others))
    shared = (key for key in mine.keys() & theirs.keys() if not key.startswith("_") and not hasattr(nn.Module, key))
    methods = {key: _TrainersMethod(mine[key], theirs[key]) for key in shared}
    return type(name, (ours, *others), {"__module__": __name__, **methods})


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningDataModule as LightningDataModule
    from pytorch_lightning import LightningModule as LightningModule
else:
    Callback, LightningDataModule, LightningModule = map(
        _base_class, ("Callback", "LightningDataModule", "LightningModule")
    )
