"""`${other.key}` and `${oc.env:NAME}`, resolved by OmegaConf."""

from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from dino_extend.errors import DinoExtendError
from dino_extend.spec.escaping import escape
from dino_extend.spec.experiment import Spec
from dino_extend.spec.overrides import merge


@dataclass(frozen=True)
class Unfilled:
    """Stands where a value could not be had. Only a task that reads the key minds."""

    reason: str


def interpolate(tree: dict[str, Any]) -> dict[str, Any]:
    """A copy of `tree` with its references resolved. They may point at keys left at their defaults."""
    defaults = escape(Spec().model_dump(mode="json", exclude_none=True))
    try:
        config = OmegaConf.create(merge(defaults, _without_unset(tree)), flags={"allow_objects": True})
    except OmegaConfBaseException as error:
        raise DinoExtendError(
            f"{error.full_key} holds a broken reference. Write one as ${{results_dir}} or ${{oc.env:NAME}}."
        ) from error
    return _resolve(tree, config, ())


def _without_unset(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_unset(item) for name, item in value.items() if item is not None and item != ""}
    return value


def _resolve(value: Any, config: Any, steps: tuple[str | int, ...]) -> Any:
    if isinstance(value, dict):
        return {name: _resolve(item, config, (*steps, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve(item, config, (*steps, index)) for index, item in enumerate(value)]
    if not (isinstance(value, str) and "${" in value):
        return value
    try:
        for step in steps:
            config = config[step]
        return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
    except InterpolationToMissingValueError:
        return Unfilled(f"{value} refers to a key that is still ???. Give that key a value.")
    except OmegaConfBaseException as error:
        return Unfilled(f"cannot resolve {value}: {str(error).splitlines()[0]}.")
