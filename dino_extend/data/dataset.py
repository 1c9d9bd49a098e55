"""Makes training batches and validation inputs from image sets."""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import box_convert

from dino_extend.data.augmentation import augment
from dino_extend.data.batch import Batch, Labels, Sample, collate
from dino_extend.data.image_set import ImageSet
from dino_extend.data.images import open_image
from dino_extend.data.sampling import BatchPlan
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

    def __init__(self, supervision: Supervision, recipe: AugmentationSpec, preprocessing: Preprocessing) -> None:
        self.supervision = supervision
        self.recipe = recipe
        self.preprocessing = preprocessing

    def __getitem__(self, plan: BatchPlan) -> Batch | DinoExtendError:
        samples: list[Sample] = []
        unreadable: dict[str, str] = {}
        images = self.supervision.images
        for index in plan.indices:
            for candidate in ((index + step) % len(images) for step in range(STAND_INS_TRIED)):
                try:
                    samples.append(self._sample(candidate, plan.seed))
                    break
                except DinoExtendError as error:
                    unreadable[str(images.path(candidate))] = str(error)
            else:
                return DinoExtendError(f"{STAND_INS_TRIED} pictures in a row cannot be read. {unreadable.popitem()[1]}")
        return collate(samples, plan.seed, unreadable)

    def _sample(self, index: int, seed: int) -> Sample:
        path = self.supervision.images.path(index)
        own, shared = Random(f"{seed} {index}"), Random(seed)
        image, labels = augment(open_image(path), self.supervision.labels(index), self.recipe, own, shared)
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
