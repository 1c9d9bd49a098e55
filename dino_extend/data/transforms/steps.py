"""From an entry of the spec to a transform whose result is checked, and whose errors name the entry."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

from torchvision.transforms import v2

from dino_extend.data.transforms.adapters import Transform, adapt
from dino_extend.data.transforms.pictures import Picture, checked_picture
from dino_extend.data.transforms.target import BoxTarget, checked_target
from dino_extend.errors import DinoExtendError
from dino_extend.spec.target import Target
from dino_extend.targets import describe_failure, instantiate, resolve

_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)
_FIRST_API = "torchvision.transforms.transforms"


class StepError(DinoExtendError):
    """Already names its entry, so that the entries around it pass it on as it is."""


@dataclass(frozen=True)
class Step:
    name: str
    transform: Transform

    def __call__(self, image: Picture, target: BoxTarget) -> tuple[Picture, BoxTarget]:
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
            f"{key} ({entry.target}) would normalise pictures twice, as dino-extend does that last. Remove it. "
            "To change the values, set dataset.augmentation.input_mean and input_std."
        )
    if module == _FIRST_API:
        raise DinoExtendError(f"{key} ({entry.target}) knows nothing of boxes. Use torchvision.transforms.v2.{name}.")
    if inspect.isfunction(found) and _needs_a_picture(found, entry):
        raise DinoExtendError(
            f"{key} ({entry.target}) takes (image, target) itself. Name a factory: a function that takes the "
            "entry's arguments and returns this one."
        )


def _needs_a_picture(function: Any, entry: Target) -> bool:
    parameter = inspect.signature(function).parameters.get("target")
    return parameter is not None and parameter.default is parameter.empty and "target" not in entry.arguments


def _checked(result: Any, names: dict[int, str]) -> tuple[Picture, BoxTarget]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise DinoExtendError(f"returned {'nothing' if result is None else found}. It must return (image, target).")
    image = checked_picture(result[0])
    height, width = v2.functional.get_size(image)
    return image, checked_target(result[1], names, (height, width))
