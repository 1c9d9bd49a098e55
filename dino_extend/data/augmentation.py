"""TAO's multi-scale training augmentation."""

from math import prod
from random import Random

import torch
from PIL import Image
from torchvision.ops import clip_boxes_to_image, remove_small_boxes

from dino_extend.core.batch import Labels
from dino_extend.core.preprocessing import fit_size
from dino_extend.spec import AugmentationSpec

MIN_BOX_SIDE = 1e-2  # in pixels; a smaller box is one that a crop has cut away


def augment(
    image: Image.Image, labels: Labels, recipe: AugmentationSpec, own: Random, shared: Random
) -> tuple[Image.Image, Labels]:
    """Flip, crop with probability 0.5, and resize.

    Sizes are drawn from `shared`, which is seeded identically for all images of a batch. Each image is distributed as
    in TAO, but a batch needs little padding, which costs time and which the backbone never sees at inference.
    """
    scale, cropping = shared.choice(recipe.scales), shared.random() < 0.5
    if own.random() < recipe.horizontal_flip_prob:
        image, labels = flip(image, labels)
    if cropping:
        image, labels = resize(image, labels, fit_size(*image.size, shared.choice(recipe.train_random_resize)))
        limits = (recipe.train_random_crop_min, recipe.train_random_crop_max)
        width, height = (_crop_side(side, *limits, shared.random()) for side in image.size)
        image, labels = _crop(image, labels, width, height, own)
    image, labels = resize(image, labels, fit_size(*image.size, scale, recipe.random_resize_max_size))
    return _capped(image, labels, recipe, own)


def leave_plain(
    image: Image.Image, labels: Labels, recipe: AugmentationSpec, own: Random, size_in_use: tuple[int, int]
) -> tuple[Image.Image, Labels]:
    """As in evaluation, but no larger than `augment` could make it, since the recipe's limits may be memory's."""
    largest = fit_size(*image.size, max(recipe.scales), recipe.random_resize_max_size)
    return _capped(*resize(image, labels, min(size_in_use, largest, key=prod)), recipe, own)


def _capped(image: Image.Image, labels: Labels, recipe: AugmentationSpec, own: Random) -> tuple[Image.Image, Labels]:
    if side := recipe.fixed_random_crop:
        return _crop(image, labels, min(side, image.width), min(side, image.height), own)
    return image, labels


def _crop_side(side: int, smallest: int, largest: int, draw: float) -> int:
    low, high = min(side, smallest), min(side, largest)
    return low + int(draw * (high - low + 1))


def flip(image: Image.Image, labels: Labels) -> tuple[Image.Image, Labels]:
    left, top, right, bottom = labels.boxes.unbind(-1)
    boxes = torch.stack([image.width - right, top, image.width - left, bottom], dim=-1)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), labels._replace(boxes=boxes)


def resize(image: Image.Image, labels: Labels, size: tuple[int, int]) -> tuple[Image.Image, Labels]:
    factors = torch.tensor([size[0] / image.width, size[1] / image.height]).tile(2)
    return image.resize(size, Image.Resampling.BILINEAR), labels._replace(boxes=labels.boxes * factors)


def _crop(image: Image.Image, labels: Labels, width: int, height: int, random: Random) -> tuple[Image.Image, Labels]:
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    boxes = clip_boxes_to_image(labels.boxes - torch.tensor([left, top]).tile(2), (height, width))
    visible = labels._replace(boxes=boxes).where(remove_small_boxes(boxes, MIN_BOX_SIDE))
    return image.crop((left, top, left + width, top + height)), visible
