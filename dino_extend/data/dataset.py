"""Makes training batches and validation inputs from image sets."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert

from dino_extend.data.augmentation import augment, leave_plain, resize
from dino_extend.data.batch import Batch, Labels, Sample, collate
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.data.sampling import BatchPlan
from dino_extend.data.transforms import UserTransforms
from dino_extend.errors import DinoExtendError
from dino_extend.preprocessing import Preprocessing
from dino_extend.spec import AugmentationSpec

STAND_INS_TRIED = 10


@dataclass(frozen=True)
class Supervision:
    """What training is told of each picture. In `images`, `crowd` marks every box that is to be ignored."""

    images: ImageSet
    scores: np.ndarray  # (boxes,) float32; 1 for a real box, else the old model's score
    exhaustive: np.ndarray  # (images, classes) bool; whether what has no box is background

    def labels(self, index: int) -> Labels:
        span = self.images.span(index)
        columns = (self.images.boxes, self.images.rows, self.scores, self.images.crowd)
        return Labels(*(torch.tensor(column[span]) for column in columns))


class TrainingBatches(Dataset):
    """Indexed by a BatchPlan. Errors are returned, since one raised in a worker would gain a traceback."""

    def __init__(
        self,
        supervision: Supervision,
        recipe: AugmentationSpec,
        preprocessing: Preprocessing,
        classes: Mapping[int, str],  # by the model's row, in the order in which `supervision` counts them
        plain_share: float,
    ) -> None:
        self.plain_share = plain_share
        self.supervision = supervision
        self.recipe = recipe
        self.preprocessing = preprocessing
        self.transforms = UserTransforms(recipe.transforms, classes)

    def __getitem__(self, plan: BatchPlan) -> Batch | DinoExtendError:
        unreadable: dict[str, str] = {}
        try:
            samples = [self._sample(*self._first_readable(index, unreadable), plan.seed) for index in plan.indices]
        except DinoExtendError as error:
            return error
        return collate(samples, plan.seed, unreadable)

    def _first_readable(self, index: int, unreadable: dict[str, str]) -> tuple[int, Image.Image]:
        """This picture or one after it. Those passed over are added to `unreadable`."""
        images = self.supervision.images
        for candidate in ((index + step) % len(images) for step in range(STAND_INS_TRIED)):
            try:
                return candidate, open_image(images.path(candidate))
            except DinoExtendError as error:
                unreadable[str(images.path(candidate))] = str(error)
        raise DinoExtendError(f"{STAND_INS_TRIED} pictures in a row cannot be read. {unreadable.popitem()[1]}")

    def _sample(self, index: int, image: Image.Image, seed: int) -> Sample:
        path = self.supervision.images.path(index)
        image, labels = self.transforms(image, self.supervision.labels(index), [seed, index], path)
        own, shared, size_in_use = Random(f"{seed} {index}"), Random(seed), self.preprocessing.input_size(*image.size)
        if not self.recipe.built_in:
            image, labels = resize(image, labels, size_in_use)
        elif self.plain_share and shared.random() < self.plain_share:
            image, labels = leave_plain(image, labels, self.recipe, own, size_in_use)
        else:
            image, labels = augment(image, labels, self.recipe, own, shared)
        boxes = box_convert(labels.boxes / torch.tensor(image.size).tile(2), "xyxy", "cxcywh")
        exhaustive = torch.tensor(self.supervision.exhaustive[index])
        return Sample(self.preprocessing.normalise(image), labels._replace(boxes=boxes), exhaustive, str(path))


class ValidationPicture(NamedTuple):
    number: int  # its place in the image set
    image: Tensor | str  # (3, H, W), or why it cannot be read


class ValidationPictures(Dataset):
    """One at a time, so that none is padded."""

    def __init__(self, images: ImageSet, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> ValidationPicture:
        try:
            return ValidationPicture(index, self.preprocessing(open_image(self.images.path(index))))
        except DinoExtendError as error:
            return ValidationPicture(index, str(error))
