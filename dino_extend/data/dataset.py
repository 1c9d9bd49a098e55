"""Makes training batches and validation inputs from image sets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler
from torchvision.ops import box_convert

from dino_extend.core.batch import Batch, Labels, Sample, collate
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.data.augmentation import augment, flip, leave_plain, resize
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import UnreadableImageError, open_image
from dino_extend.data.transforms import UserTransforms
from dino_extend.spec import AugmentationSpec

ASPECT_GROUPS_PER_OCTAVE = 3

MAX_READ_ATTEMPTS = 10


class BatchPlan(NamedTuple):
    """All that a loader worker needs to make a batch, so that the result does not depend on which one does."""

    indices: list[int]
    seed: int


class BatchPlanner(DistributedSampler):
    """Shuffles images into batches of similar aspect ratio, and shards the batches across ranks.

    It is a DistributedSampler so that Lightning sets its epoch and does not wrap it in another.
    """

    def __init__(
        self, sizes: np.ndarray, batch_size: int, seed: int, ranks: int = 1, rank: int = 0, repeats: int = 1
    ) -> None:
        super().__init__(range(repeats * math.ceil(len(sizes) / batch_size)), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self.batch_size, self.repeats = batch_size, repeats
        self.groups = np.round(np.log2(sizes[:, 0] / sizes[:, 1]) * ASPECT_GROUPS_PER_OCTAVE)
        self._done: dict[int, int] = {}  # epoch -> batches that an interrupted run got through

    def start_at(self, epoch: int, batches_done: int) -> None:
        """For a resumed run. Lightning sets the epoch only after it has begun to load the first one."""
        self.set_epoch(epoch)
        self._done = {epoch: batches_done}

    def __iter__(self) -> Iterator[BatchPlan]:
        random = np.random.default_rng([self.seed, self.epoch])
        batches = []
        for _ in range(self.repeats):
            order = random.permutation(len(self.groups))
            order = order[self.groups[order].argsort(kind="stable")]
            batches += np.split(order, range(self.batch_size, len(order), self.batch_size))
        # Batches repeat until every rank has as many, or the last ranks would wait for ever.
        dealt = np.resize(random.permutation(len(batches)), self.total_size)
        seeds = random.integers(2**31, size=self.total_size)
        plans = [BatchPlan(batches[batch].tolist(), int(seed)) for batch, seed in zip(dealt, seeds, strict=True)]
        own = plans[self.rank :: self.num_replicas]
        done = self._done.get(self.epoch, 0)  # Lightning resumes by running only as many as were left
        return iter(own[done:] + own[:done])


@dataclass(frozen=True)
class Supervision:
    """The training targets of each image. The columns are as in `Labels`, for all the boxes of `images`."""

    images: ImageSet
    scores: np.ndarray  # (boxes,) float32
    is_pseudo: np.ndarray  # (boxes,) bool
    ignored: np.ndarray  # (boxes,) bool
    exhaustive: np.ndarray  # (images, classes) bool; whether the class is exhaustively labelled

    @staticmethod
    def plain(images: ImageSet) -> "Supervision":
        """The ground truth, with all else as background whether or not the image is labelled for the class."""
        count, everywhere = len(images.class_ids), np.ones(images.coverage.shape, bool)
        return Supervision(images, np.ones(count, np.float32), np.zeros(count, bool), images.crowd, everywhere)

    def labels(self, index: int) -> Labels:
        span = self.images.span(index)
        columns = (self.images.boxes, self.images.class_ids, self.scores, self.is_pseudo, self.ignored)
        return Labels(*(torch.tensor(column[span]) for column in columns))

    def object_counts(self) -> np.ndarray:
        """(classes,) targets per class, without the ignore regions."""
        return np.bincount(self.images.class_ids[~self.ignored], minlength=self.exhaustive.shape[1])


class TrainingBatches(Dataset):
    """Indexed by a BatchPlan. Errors are returned, since one raised in a worker would gain a traceback."""

    def __init__(
        self,
        supervision: Supervision,
        recipe: AugmentationSpec,
        preprocessing: Preprocessing,
        classes: Sequence[str],
        plain_share: float,
        fixed_views: int = 0,  # if not 0, each image is augmented in only so many ways, whose features can be cached
        model_size: Preprocessing | None = None,  # if an add-on of another size trains: it sees the model's input
    ) -> None:
        self.model_size = model_size
        self.plain_share = plain_share
        self.fixed_views = fixed_views
        self.supervision = supervision
        self.recipe = recipe
        self.preprocessing = preprocessing
        self.transforms = UserTransforms(recipe.transforms, dict(enumerate(classes)))

    def __getitem__(self, plan: BatchPlan) -> Batch | DinoExtendError:
        try:
            return self._batch(plan, Random(plan.seed).randrange(self.fixed_views) if self.fixed_views else None)
        except DinoExtendError as error:
            return error

    def view(self, index: int, view: int) -> Batch:
        """One fixed view of one image."""
        return self._batch(BatchPlan([index], view), view)

    def _batch(self, plan: BatchPlan, view: int | None) -> Batch:
        unreadable: dict[str, str] = {}
        samples = [self._sample(*self._first_readable(index, unreadable), plan.seed, view) for index in plan.indices]
        return replace(collate(samples, plan.seed, unreadable), indices=plan.indices)

    def _first_readable(self, index: int, unreadable: dict[str, str]) -> tuple[int, Image.Image]:
        """This image or one after it. Those skipped are added to `unreadable`."""
        images = self.supervision.images
        for candidate in ((index + step) % len(images) for step in range(MAX_READ_ATTEMPTS)):
            try:
                return candidate, open_image(images.path(candidate), self.preprocessing.deep_pixels)
            except UnreadableImageError as error:
                unreadable[str(images.path(candidate))] = str(error)
        raise DinoExtendError(f"{MAX_READ_ATTEMPTS} images in a row cannot be read. {unreadable.popitem()[1]}")

    def _sample(self, index: int, image: Image.Image, seed: int, view: int | None) -> Sample:
        path = self.supervision.images.path(index)
        seed = seed if view is None else view
        image, labels = self.transforms(image, self.supervision.labels(index), [seed, index], path)
        if self.model_size:
            image, labels = resize(image, labels, self.model_size.input_size(*image.size))
        own, shared, size_in_use = Random(f"{seed} {index}"), Random(seed), self.preprocessing.input_size(*image.size)
        if not self.recipe.built_in:
            image, labels = resize(image, labels, size_in_use)
        elif view == 1 and self.recipe.horizontal_flip_prob:
            image, labels = leave_plain(*flip(image, labels), self.recipe, own, size_in_use)
        elif view == 0 or (view is None and self.plain_share and shared.random() < self.plain_share):
            image, labels = leave_plain(image, labels, self.recipe, own, size_in_use)
        else:
            image, labels = augment(image, labels, self.recipe, own, shared)
        return _as_sample(image, labels, self.supervision, index, self.preprocessing)


class BlankBatches(Dataset):
    """Only says which images each batch has, for add-ons that hold those images' features."""

    def __init__(self, supervision: Supervision) -> None:
        self.supervision = supervision

    def __getitem__(self, plan: BatchPlan) -> Batch:
        labels, images = self.supervision.labels, self.supervision.images
        blank = torch.zeros(3, 0, 0), torch.zeros(images.coverage.shape[1], dtype=torch.bool)
        samples = [Sample(blank[0], labels(index), blank[1], str(images.path(index))) for index in plan.indices]
        return replace(collate(samples, plan.seed), indices=plan.indices)


def _as_sample(
    image: Image.Image, labels: Labels, supervision: Supervision, index: int, preprocessing: Preprocessing
) -> Sample:
    boxes = box_convert(labels.boxes / torch.tensor(image.size).tile(2), "xyxy", "cxcywh")
    exhaustive, path = torch.tensor(supervision.exhaustive[index]), supervision.images.path(index)
    return Sample(preprocessing.normalise(image), labels._replace(boxes=boxes), exhaustive, str(path))


class ValidationImage(NamedTuple):
    number: int  # its place in the image set
    image: Tensor | str  # (3, H, W), or why it cannot be read


class ValidationImages(Dataset):
    """One at a time, so that none is padded."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> ValidationImage:
        try:
            image = open_image(self.images.path(index), self.preprocessing.deep_pixels)
            return ValidationImage(index, self.preprocessing(image))
        except UnreadableImageError as error:
            return ValidationImage(index, str(error))
