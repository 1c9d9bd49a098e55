"""Runs the user's transforms on one picture, repeatably."""

import multiprocessing
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dino_extend.data.batch import Labels
from dino_extend.data.transforms.pictures import Picture, to_pillow
from dino_extend.data.transforms.steps import Step, StepError, build_step
from dino_extend.data.transforms.target import LabelCodes
from dino_extend.errors import DinoExtendError
from dino_extend.spec.target import Target

KEY = "dataset.augmentation.transforms"


class UserTransforms:
    """Imports nothing until it is used. `classes` is as for LabelCodes."""

    def __init__(self, entries: Sequence[Target], classes: Mapping[int, str]) -> None:
        self.entries = entries
        self.classes = classes

    @cached_property
    def steps(self) -> list[Step]:
        with _seeded([0]):  # a factory that draws must draw alike in every worker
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
        picture: Picture = image
        target = codes.target((image.height, image.width))
        try:
            with _seeded(seed):
                for step in self.steps:
                    picture, target = step(picture, target)
        except StepError as error:
            raise DinoExtendError(f"{error} The picture was {path} ({image.width} x {image.height}).") from error
        return to_pillow(picture), codes.labels(target)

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
