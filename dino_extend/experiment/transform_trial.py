"""Tries the user's transforms on a few training pictures, so that a mistake shows before training starts."""

from collections.abc import Sequence

import numpy as np
import torch

from dino_extend.data.dataset import Supervision
from dino_extend.data.findings import Findings
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.data.transforms import KEY, UserTransforms
from dino_extend.errors import DinoExtendError
from dino_extend.retention.supervision import plain
from dino_extend.spec.target import Target

TRIALS = 8  # enough to meet most transforms that apply only by chance


def try_transforms(entries: Sequence[Target], images: ImageSet, classes: Sequence[str], findings: Findings) -> None:
    transforms = UserTransforms(entries, dict(enumerate(classes)))
    with findings.catching("transforms"):
        if not transforms.steps or not len(images):
            return
        supervision = plain(images)
        for seed, index in enumerate(_awkward_pictures(images)):
            if not _repeats(transforms, supervision, index, seed):
                findings.warn(
                    "transforms_not_repeatable",
                    f"{KEY} gave two results for one picture and seed, so the run cannot be repeated, and workers "
                    "may draw alike. Draw from random, numpy.random or torch, or seed your own generator in each "
                    "call with random.getrandbits(32).",
                )


def _awkward_pictures(images: ImageSet) -> list[int]:
    """The narrowest, the lowest, those with the fewest and the most boxes, and then others."""
    counts = np.diff(images.starts)
    extremes = [*images.sizes.argmin(0), counts.argmin(), counts.argmax()]
    return [int(index) for index in (*extremes, *np.linspace(0, len(images) - 1, TRIALS - len(extremes)))]


def _repeats(transforms: UserTransforms, supervision: Supervision, index: int, seed: int) -> bool:
    path = supervision.images.path(index)
    try:
        image = open_image(path)
    except DinoExtendError:
        return True  # training skips such a picture, and says so
    first, second = (transforms(image.copy(), supervision.labels(index), [seed], path) for _ in range(2))
    return first[0] == second[0] and all(map(torch.equal, first[1], second[1]))
