"""The images that an export is checked on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dino_extend.checkpoint.store import Checkpoint
from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import is_video, list_images, open_image, probe_image
from dino_extend.deploy import tasks
from dino_extend.spec import Spec

MAX_IMAGES = 100
_PATCHES = (12, 8)  # of a generated image: sharp edges give the proposals something to differ on


@dataclass(frozen=True)
class Samples:
    paths: list[Path]  # none if the user has none
    labelled: ImageSet | None = None  # the same images

    def usual_size(self) -> tuple[int, int] | None:
        """The (width, height) of the image with the median aspect ratio."""
        return self.image_set(0).typical_size() if self.paths else None

    def sizes(self) -> set[tuple[int, int]]:
        return {probe_image(path)[0] for path in self.paths}

    def image_set(self, classes: int) -> ImageSet:
        return self.labelled or without_labels(self.paths, classes)

    def at_most(self, count: int) -> "Samples":
        chosen = spread(len(self.paths), count)
        return Samples([self.paths[index] for index in chosen], self.labelled and self.labelled.select(chosen))

    def images(self, preprocessing: Preprocessing, count: int) -> Iterator[Image.Image]:
        """Generated images make up the number."""
        yield from (open_image(path, preprocessing.deep_pixels) for path in self.at_most(count).paths)
        yield from map(generated, range(len(self.paths), count))

    def tensors(self, preprocessing: Preprocessing, count: int) -> Tensor:
        """(count, 3, H, W)."""
        return torch.stack([preprocessing(image) for image in self.images(preprocessing, count)])


def find_samples(spec: Spec, checkpoint: Checkpoint, given: Path | None) -> tuple[Samples, Checkpoint]:
    """`given`, else what `evaluate` measures on, else any folder of the spec. Labels may name its classes."""
    if given is not None:
        if not (paths := list_images([given])):
            raise DinoExtendError(f"There are no images in {given}. Check the path.")
        return _unlabelled(paths), checkpoint
    dataset = spec.dataset
    if dataset.test_data_sources or dataset.val_data_sources:
        try:
            data = tasks.labelled_data(spec, checkpoint)
        except DinoExtendError as error:  # an export needs no data, and is often made on another machine
            notice(f"The export is checked without the spec's labelled data, which cannot be used. {error}")
        else:
            chosen = data.images.select(spread(len(data.images), MAX_IMAGES))
            return Samples(chosen.paths(), chosen), data.checkpoint
    sources = (*dataset.test_data_sources, *dataset.val_data_sources, *dataset.train_data_sources)
    folders = [*(source.image_dir for source in sources), *dataset.infer_data_sources.image_dir]
    listings = (list_images([folder]) for folder in folders if folder and folder.exists() and not is_video(folder))
    return _unlabelled(next(filter(None, listings), [])), checkpoint


def without_labels(paths: Sequence[Path], classes: int) -> ImageSet:
    return ImageSet(
        encoded_paths=np.array([bytes(path) for path in paths]),
        sizes=np.array([probe_image(path)[0] for path in paths]),
        coverage=np.zeros((len(paths), classes), dtype=np.uint8),
        starts=np.zeros(len(paths) + 1, dtype=np.int64),
        boxes=np.zeros((0, 4), dtype=np.float32),
        class_ids=np.zeros(0, dtype=np.int64),
        crowd=np.zeros(0, dtype=bool),
    )


def _unlabelled(paths: list[Path]) -> Samples:
    return Samples([paths[index] for index in spread(len(paths), MAX_IMAGES)])


def spread(total: int, limit: int) -> list[int]:
    """Evenly spaced indices, since consecutive images often show one scene."""
    count = min(total, limit)
    return [index * total // count for index in range(count)]


def generated(seed: int, size: tuple[int, int] = (768, 512)) -> Image.Image:
    patches = np.random.default_rng(seed).integers(0, 256, (*_PATCHES[::-1], 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)
