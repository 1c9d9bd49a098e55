"""The user's own augmentations: `dataset.augmentation.transforms`."""

from dino_extend.data.transforms.pipeline import KEY, UserTransforms

__all__ = ["KEY", "UserTransforms"]
