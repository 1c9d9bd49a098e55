"""The `dataset` section."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from dino_extend.spec.base import CommaList, Fraction, OneOrMore, Section
from dino_extend.spec.sources import DataSource, InferenceSources
from dino_extend.spec.target import Target


class AugmentationSpec(Section):
    """How pictures are resized, cropped and normalised."""

    transforms: OneOrMore[Target] = Field(default=[])
    """Applied to training pictures first: torchvision v2 or Albumentations transforms, or your own factories."""
    built_in: bool = True
    """Flip, crop and rescale at random, as TAO does. If false, training pictures are resized as in evaluation."""
    plain_share: Fraction | None = None
    """Share of batches that are only resized, as in evaluation. Unset: 0.5 when old classes are kept, else 0."""
    scales: CommaList[PositiveInt] = Field(default=list(range(480, 801, 32)), min_length=1)
    """Short sides to choose from in training."""
    train_random_resize: CommaList[PositiveInt] = Field(default=[400, 500, 600], min_length=1)
    """Short sides to choose from before a crop."""
    train_random_crop_min: PositiveInt = 384
    """Shortest side of a crop."""
    train_random_crop_max: PositiveInt = 600
    """Longest side of a crop."""
    fixed_random_crop: PositiveInt | None = None
    """After resizing, crop at random so that neither side is longer than this."""
    horizontal_flip_prob: Fraction = 0.5
    """Chance of a left-right flip."""
    test_random_resize: PositiveInt = 800
    """Short side outside training. Unset: the checkpoint's, if it stores one."""
    random_resize_max_size: PositiveInt = 1333
    """Cap on the long side. Unset: the checkpoint's, if it stores one."""
    input_mean: CommaList[float] = Field(default=[0.485, 0.456, 0.406], min_length=3, max_length=3)
    """Mean of red, green and blue. Unset: the checkpoint's, if it stores one."""
    input_std: CommaList[PositiveFloat] = Field(default=[0.229, 0.224, 0.225], min_length=3, max_length=3)
    """Deviation of red, green and blue. Unset: the checkpoint's, if it stores one."""

    @model_validator(mode="after")
    def _crop_range_is_ordered(self) -> Self:
        low, high = self.train_random_crop_min, self.train_random_crop_max
        if low > high:
            raise ValueError(f"train_random_crop_min ({low}) must not be above train_random_crop_max ({high})")
        return self


class DatasetSpec(Section):
    """The data, and how it is loaded."""

    train_data_sources: OneOrMore[DataSource] = Field(default=[])
    """What `train` learns from."""
    val_data_sources: OneOrMore[DataSource] = Field(default=[])
    """What `train` measures itself on."""
    test_data_sources: OneOrMore[DataSource] = Field(default=[])
    """What `evaluate` and `compare` measure on."""
    infer_data_sources: InferenceSources = Field(default_factory=InferenceSources)
    """What `inference` runs on."""
    num_classes: PositiveInt | None = None
    """Rows of the class head, with the background row. Unset: from the checkpoint or the data."""
    class_aliases: dict[str, str] = Field(default={})
    """Maps a name in the data to the model's name for it."""
    ignore_classes: CommaList[str] = Field(default=[])
    """Names in the data to leave out."""
    eval_class_ids: CommaList[int] | None = None
    """Measure only the categories with these ids. Unset: all."""
    batch_size: PositiveInt = 4
    """Pictures in a batch, on each device."""
    workers: NonNegativeInt = 8
    """Processes that load pictures."""
    pin_memory: bool = True
    """Load batches into page-locked memory, for a GPU."""
    augmentation: AugmentationSpec = Field(default_factory=AugmentationSpec)
    """How pictures are resized, cropped and normalised."""

    @field_validator("batch_size", mode="before")
    @classmethod
    def _minus_one_is_the_default(cls, value: Any) -> Any:
        # TAO's deployment specs write -1 for "any".
        return cls.model_fields["batch_size"].default if str(value) == "-1" else value
