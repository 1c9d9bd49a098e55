"""The loggers and callbacks that a spec names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from dino_extend.errors import DinoExtendError
from dino_extend.spec import TrainSpec
from dino_extend.spec.target import TARGET_KEY, Target
from dino_extend.targets import instantiate

# Lightning is published under both names, and a Trainer takes only the classes of its own.
THEIR_PACKAGE, OUR_PACKAGE = "lightning.pytorch.", "pytorch_lightning."
_HOMES = {"train.loggers": Logger, "train.callbacks": Callback}


def user_loggers(train: TrainSpec) -> list[Logger]:
    return _build(train.loggers, "train.loggers")


def user_callbacks(train: TrainSpec) -> list[Callback]:
    return _build(train.callbacks, "train.callbacks")


@contextmanager
def explained_extensions(train: TrainSpec) -> Iterator[None]:
    """Passes on Lightning's objection to a user's entry, such as a monitor that is never logged."""
    try:
        yield
    except MisconfigurationException as error:
        if not (train.loggers or train.callbacks):
            raise
        raise DinoExtendError(f"Lightning refuses an entry of train.callbacks or train.loggers: {error}") from error


def _build(entries: Sequence[Target], key: str) -> list[Any]:
    built = []
    for index, entry in enumerate(entries):
        made = instantiate(Target.model_construct(_in_our_package(entry.root)), f"{key}.{index}")
        if not isinstance(made, _HOMES[key]):
            raise DinoExtendError(
                f"{key}.{index}: {entry.target} gives a {type(made).__name__}, which is not a "
                f"{_HOMES[key].__name__} of pytorch_lightning. {_advice(made)}"
            )
        built.append(made)
    return built


def _in_our_package(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    entry = {name: _in_our_package(item) for name, item in value.items()}
    if entry.get(TARGET_KEY, "").startswith(THEIR_PACKAGE):
        entry[TARGET_KEY] = entry[TARGET_KEY].replace(THEIR_PACKAGE, OUR_PACKAGE, 1)
    return entry


def _advice(made: object) -> str:
    if home := next((key for key, kind in _HOMES.items() if isinstance(made, kind)), None):
        return f"Move it to {home}."
    if any(parent.__module__.startswith(THEIR_PACKAGE) for parent in type(made).__mro__):
        return "It is built on lightning.pytorch: import its base class from pytorch_lightning instead."
    return "Name a subclass of that, or a function that returns one."
