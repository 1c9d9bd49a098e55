"""What a study records of itself, so that only trials that can be compared end up in it."""

from typing import Any

from dino_extend.spec.values import PLAIN_SHARE_KEY
from dino_extend.training.data_module import DinoDataModule
from dino_extend.training.identity import describe_run
from dino_extend.tuning.settings import SETTINGS, label, read
from dino_extend.tuning.space import Space

FORMAT_VERSION = 1


def describe_study(data: DinoDataModule, space: Space) -> dict[str, Any]:
    run, tree = describe_run(data, processes=1), data.spec.model_dump()
    inputs = {name: run["experiment"][name] for name in ("starting model", "backbone", "classes", "training data")}
    return {
        "format_version": FORMAT_VERSION,
        "inputs": inputs | {"validation data": run["validation"]},
        "space": space.describe(),
        "settings": {key: label(read(tree, key)) for key in SETTINGS if key not in space.dimensions},
    }


def difference(stored: dict[str, Any] | None, ours: dict[str, Any]) -> str | None:
    """How the stored study differs, as the rest of a sentence about it."""
    if stored is None:
        return "was not made by dino-extend"
    if stored["format_version"] > FORMAT_VERSION:
        return "was made by a later version of dino-extend"
    if inputs := [name for name, value in ours["inputs"].items() if stored["inputs"].get(name) != value]:
        return f"differs from this spec in its {' and '.join(inputs)}"
    then, now = stored["space"], ours["space"]
    if searched := [key for key in then | now if then.get(key) != now.get(key)]:
        return f"searches another space: it differs in {', '.join(searched)}"
    then, now = {PLAIN_SHARE_KEY: label(0.0)} | stored["settings"], ours["settings"]
    # A key that only one side knows came with another version of dino-extend.
    changes = [f"{key} was {then[key]} and is now {now[key]}" for key in now if then.get(key, now[key]) != now[key]]
    return f"was run with other settings: {'; '.join(changes)}" if changes else None
