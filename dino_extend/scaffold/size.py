"""The input size of a first spec. It is the model's: the size of the new images has no say in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.checkpoint.stored_size import stored_size
from dino_extend.core.classes import display_names
from dino_extend.core.devices import pick_device
from dino_extend.core.display import notice, warn
from dino_extend.core.findings import Findings
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.source import Source
from dino_extend.prepare.alignment import align
from dino_extend.prepare.class_names import Vocabulary
from dino_extend.prepare.input_size import probe_checkpoint, training_scales


@dataclass(frozen=True)
class ChosenSize:
    size: Preprocessing
    reason: str
    is_written: bool  # a stored size stays with the checkpoint, and a guess must not pass for a choice

    def keys(self) -> dict[str, Any]:
        """Of `dataset.augmentation`."""
        served = {"test_random_resize": self.size.short_side, "random_resize_max_size": self.size.max_side}
        return training_scales(self.size) | (served if self.is_written else {})

    def __str__(self) -> str:
        return f"Input size: {self.size.size_text} ({self.reason})."


def choose_size(checkpoint: Checkpoint, given: Preprocessing | None, sources: Iterable[Source]) -> ChosenSize:
    """The user's size, else the checkpoint's, else the best of a probe, else TAO's."""
    stored = stored_size(checkpoint)
    if given and not (stored and stored.size_text == given.size_text):
        return _as_given(given, stored, checkpoint)
    if stored:
        return ChosenSize(stored, "stored in the checkpoint", is_written=False)
    classes, default = display_names(checkpoint.metadata.classes), Preprocessing()
    aligned = [align(source, classes, Vocabulary({}, ()), Findings()) for source in sources]
    notice(f"{checkpoint.path} stores no input size, so it is tried at a few. --input-size skips this.")
    if probe := probe_checkpoint(checkpoint, aligned, default, pick_device([0])):
        return ChosenSize(probe.best, f"from a probe: {probe}", is_written=True)
    warn(
        "The input size is a guess: the model could not be run, or finds too little of its classes in these images. "
        "At a wrong size the old classes lose AP. If it was not trained at TAO's default, run `init` with "
        "--input-size, or store the size with `dino-extend remap --input-size`."
    )
    return ChosenSize(default, "TAO's default, a guess", is_written=False)


def _as_given(given: Preprocessing, stored: Preprocessing | None, checkpoint: Checkpoint) -> ChosenSize:
    if given.stretch_to:
        notice(
            f"A spec cannot stretch images in training, so they are fitted within {given.size_text}. To stretch them, "
            "store that size with `dino-extend remap --input-size`."
        )
    if stored:
        notice(f"The size of {checkpoint.path} is {stored.size_text}, which it keeps beside an add-on.")
    return ChosenSize(replace(given, stretch_to=None), "as given", is_written=True)
