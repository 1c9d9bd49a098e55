"""The user's own augmentations: `dataset.augmentation.transforms`."""

import inspect
import multiprocessing
import random
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from dino_extend.core.batch import Labels
from dino_extend.core.errors import DinoExtendError
from dino_extend.data.transform_adapters import (
    AnyImage,
    BoxTarget,
    LabelCodes,
    Transform,
    adapt,
    checked_image,
    checked_target,
    to_pillow,
)
from dino_extend.spec.target import Target
from dino_extend.spec.user_code import describe_failure, instantiate, resolve

_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)
_FIRST_API = "torchvision.transforms.transforms"

KEY = "dataset.augmentation.transforms"

__all__ = ["KEY", "UserTransforms"]


class StepError(DinoExtendError):
    """Already names its entry, so that the entries around it pass it on as it is."""


@dataclass(frozen=True)
class Step:
    name: str
    transform: Transform

    def __call__(self, image: AnyImage, target: BoxTarget) -> tuple[AnyImage, BoxTarget]:
        names = target["class_names"]
        try:
            result = self.transform(image, {**target, "class_names": dict(names)})
        except StepError:
            raise
        except Exception as error:
            raise StepError(f"{self.name} failed with {describe_failure(error)}") from error
        try:
            return _checked(result, names)
        except DinoExtendError as error:
            raise StepError(f"{self.name} {error}") from error


def build_step(entry: Target, key: str) -> Step:
    for inner_key, inner in entry.walk(key):
        _check_choice(inner, inner_key)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"Argument\(s\) .* not valid")  # Albumentations would go on without them
        return _step(instantiate(entry, key), entry, key)


def _step(transform: Any, entry: Target, key: str) -> Step:
    name = f"{key} ({entry.target})"
    if not callable(transform):
        raise DinoExtendError(
            f"{name} gave a {type(transform).__name__}, not a transform. "
            "A factory must return a function of (image, target)."
        )
    listed = entry.arguments.get("transforms")
    if isinstance(transform, _CONTAINERS) and entry.target.startswith("torchvision.") and isinstance(listed, list):
        # Its members become steps too, so that they can be of any kind.
        members = enumerate(zip(transform.transforms, listed, strict=True))
        transform.transforms = [_member(built, given, f"{key}.transforms.{index}") for index, (built, given) in members]
    try:
        return Step(name, adapt(transform))
    except Exception as error:
        raise DinoExtendError(f"{name} cannot be used with boxes: {describe_failure(error)}") from error


def _member(transform: Any, given: Any, key: str) -> Step:
    if not Target.is_entry(given):
        raise DinoExtendError(f"{key} is {given!r}. Write `_target_: package.name`, with its arguments below it.")
    return _step(transform, Target.model_construct(given), key)


def _check_choice(entry: Target, key: str) -> None:
    found = resolve(entry.target, key)
    module, name = getattr(found, "__module__", None) or "", getattr(found, "__name__", "")
    if name == "Normalize" and module.startswith(("torchvision.", "albumentations.")):
        raise DinoExtendError(
            f"{key} ({entry.target}) would normalise images twice, as dino-extend does that last. Remove it. "
            "To change the values, set dataset.augmentation.input_mean and input_std."
        )
    if module == _FIRST_API:
        raise DinoExtendError(f"{key} ({entry.target}) does not transform boxes. Use torchvision.transforms.v2.{name}.")
    if inspect.isfunction(found) and _needs_an_image(found, entry):
        raise DinoExtendError(
            f"{key} ({entry.target}) takes (image, target) itself. Name a factory: a function that takes the "
            "entry's arguments and returns this one."
        )


def _needs_an_image(function: Any, entry: Target) -> bool:
    parameter = inspect.signature(function).parameters.get("target")
    return parameter is not None and parameter.default is parameter.empty and "target" not in entry.arguments


def _checked(result: Any, names: dict[int, str]) -> tuple[AnyImage, BoxTarget]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise DinoExtendError(f"returned {'nothing' if result is None else found}. It must return (image, target).")
    image = checked_image(result[0])
    height, width = v2.functional.get_size(image)
    return image, checked_target(result[1], names, (height, width))


class UserTransforms:
    """Imports nothing until it is used."""

    def __init__(self, entries: Sequence[Target], classes: Sequence[str]) -> None:
        self.entries = entries
        self.classes = classes

    @cached_property
    def steps(self) -> list[Step]:
        with _seeded([0]):  # a factory's random draws must be the same in every worker
            return [build_step(entry, f"{KEY}.{index}") for index, entry in enumerate(self.entries)]

    @property
    def can_run_in_workers(self) -> bool:
        """A worker that is not forked cannot find what a notebook or a prompt has defined."""
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        names = [inner.target for entry in self.entries for _, inner in entry.walk(KEY)]
        in_main = any(name.startswith(("__main__:", "__main__.")) for name in names)
        return method == "fork" or not in_main or hasattr(sys.modules["__main__"], "__file__")

    def __call__(
        self, image: Image.Image, labels: Labels, seed: Sequence[int], path: Path
    ) -> tuple[Image.Image, Labels]:
        if not self.entries:
            return image, labels
        codes = LabelCodes(labels, self.classes)
        current: AnyImage = image
        target = codes.target((image.height, image.width))
        try:
            with _seeded(seed):
                for step in self.steps:
                    current, target = step(current, target)
        except StepError as error:
            raise DinoExtendError(f"{error} The image was {path} ({image.width} x {image.height}).") from error
        return to_pillow(current), codes.labels(target)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker builds its own steps, since a closure cannot be pickled."""
        return {"entries": self.entries, "classes": self.classes}


@contextmanager
def _seeded(seed: Sequence[int]) -> Iterator[None]:
    """Seeds the global generators, and puts them back: with no workers, they are the training process's own."""
    for_python, for_numpy, for_torch = np.random.SeedSequence(seed).generate_state(3).tolist()
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed would seed the GPUs too
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
