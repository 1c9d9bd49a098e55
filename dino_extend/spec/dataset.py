"""The `dataset` section."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dino_extend.spec.base import AbsolutePath, ClassNames, CommaList, Fraction, OneOrMore, Section
from dino_extend.spec.target import Target
from dino_extend.spec.view_stages import is_collection, source_keys

_FILE_KEYS = ("json_file", "label_dir", "format", "class_names", "image_list", "exclude_list")
_FIFTYONE_KEYS = ("label_field", "saved_view", "tags", "stages")


def with_named_samples(value: Any) -> Any:
    """A FiftyOne dataset or view, alone or under `fiftyone`, as the keys that name it. Anything else is unchanged."""
    if is_collection(value):
        return source_keys(value)
    if isinstance(value, Mapping) and is_collection(value.get("fiftyone")):
        return {**value, **source_keys(value["fiftyone"])}
    return value


class DataSource(Section):
    """A folder of images and its annotations, or a FiftyOne dataset."""

    image_dir: AbsolutePath | None = None
    """The folder of images. For replay, also a video or a folder of them. FiftyOne needs it only for moved images."""
    json_file: AbsolutePath | None = None
    """The annotations, as a COCO, Label Studio or CSV file, or a pattern such as `shards/*` for several files."""
    label_dir: AbsolutePath | None = None
    """The annotations, as a folder of Pascal VOC, YOLO, KITTI, labelme, CVAT or CSV files."""
    format: Literal["coco", "voc", "yolo", "kitti", "labelme", "cvat", "label_studio", "csv"] | None = None
    """The annotations' format. Unset: inferred from the files."""
    class_names: ClassNames | None = None
    """The names of YOLO's class numbers: a file or a list."""
    image_list: OneOrMore[AbsolutePath] = Field(default=[])
    """Use only the images that these text files name, one path or stem a line. Unset: every image."""
    exclude_list: OneOrMore[AbsolutePath] = Field(default=[])
    """Leave out the images that these text files name, or that are in these folders."""
    fiftyone: str | None = None
    """The name of a FiftyOne dataset, in place of files. From Python, also a dataset or a view."""
    label_field: str | None = None
    """The FiftyOne field that holds the boxes. Unset: the only one."""
    saved_view: str | None = None
    """The saved view of the FiftyOne dataset to use. Unset: every sample."""
    tags: CommaList[str] = Field(default=[])
    """Use only the FiftyOne samples that have one of these tags."""
    stages: str | None = None
    """The stages of a FiftyOne view, as JSON. It is filled in when Python passes a view."""
    labelled_classes: CommaList[str] | None = None
    """The classes that these images were labelled for. Unset: those that have boxes here."""
    incomplete_classes: CommaList[str] = Field(default=[])
    """Classes of which only some objects have a box here."""
    video_frames: NonNegativeInt = 300
    """The most frames to take from the videos of a replay source without labels; 0 leaves them out."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.fiftyone and (stray := [key for key in _FILE_KEYS if getattr(self, key)]):
            raise ValueError(f"fiftyone brings its own labels, so remove {' and '.join(stray)}")
        if not self.fiftyone and (stray := [key for key in _FIFTYONE_KEYS if getattr(self, key)]):
            raise ValueError(f"{stray[0]} applies only to a FiftyOne dataset, so set fiftyone to its name")
        if not self.fiftyone and self.image_dir is None:  # reported under its own key, as any missing value is
            raise ValidationError.from_exception_data(
                "DataSource", [{"type": "missing", "loc": ("image_dir",), "input": {}}]
            )
        return self


class InferenceSources(Section):
    """The images and videos that `inference` runs on."""

    image_dir: OneOrMore[AbsolutePath] = Field(default=[])
    """One or more images, videos or folders of them."""
    classmap: AbsolutePath | None = None
    """TAO's file of class names, whose first line is class id 1."""


class AugmentationSpec(Section):
    """How images are resized, cropped and normalised."""

    transforms: OneOrMore[Target] = Field(default=[])
    """Applied to training images first: torchvision v2 or Albumentations transforms, or your own factories."""
    built_in: bool = True
    """Flip, crop and rescale at random, as TAO does. If false, training images are resized as in evaluation."""
    plain_share: Fraction | None = None
    """Fraction of batches that are only resized, as in evaluation. Unset: 0.5 when old classes are kept, else 0."""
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
    """Probability of a horizontal flip."""
    test_random_resize: PositiveInt = 800
    """Short side outside training. Unset: the checkpoint's, if it stores one."""
    random_resize_max_size: PositiveInt = 1333
    """Cap on the long side. Unset: the checkpoint's, if it stores one."""
    input_mean: CommaList[float] = Field(default=[0.485, 0.456, 0.406], min_length=3, max_length=3)
    """Mean of red, green and blue. Unset: the checkpoint's, if it stores one."""
    input_std: CommaList[PositiveFloat] = Field(default=[0.229, 0.224, 0.225], min_length=3, max_length=3)
    """Std of red, green and blue. Unset: the checkpoint's, if it stores one."""

    @model_validator(mode="after")
    def _crop_range_is_ordered(self) -> Self:
        low, high = self.train_random_crop_min, self.train_random_crop_max
        if low > high:
            raise ValueError(f"train_random_crop_min ({low}) must not be above train_random_crop_max ({high})")
        return self


class DatasetSpec(Section):
    """The data, and how it is loaded."""

    train_data_sources: OneOrMore[DataSource] = Field(default=[])
    """The training data."""
    val_data_sources: OneOrMore[DataSource] = Field(default=[])
    """The validation data."""
    test_data_sources: OneOrMore[DataSource] = Field(default=[])
    """The test data, for `evaluate` and `compare`."""
    infer_data_sources: InferenceSources = Field(default_factory=InferenceSources)
    """What `inference` runs on."""
    decisions: OneOrMore[AbsolutePath] = Field(default=[])
    """Files saved from the page of `review`, oldest first. They correct labels and add training images."""
    num_classes: PositiveInt | None = None
    """Number of classes, including the background. Unset: from the checkpoint or the data."""
    class_aliases: dict[str, str] = Field(default={})
    """Maps a name in the data to the model's name for it."""
    ignore_classes: CommaList[str] = Field(default=[])
    """Names in the data to leave out."""
    skip_broken: bool = False
    """Leave out the images and boxes that cannot be used, with a warning that counts them, instead of stopping."""
    eval_class_ids: CommaList[int] | None = None
    """Evaluate only the categories with these ids. Unset: all."""
    batch_size: PositiveInt = 4
    """Images per batch, on each device."""
    workers: NonNegativeInt = 8
    """Data loader worker processes."""
    pin_memory: bool = True
    """Load batches into page-locked memory, for a GPU."""
    augmentation: AugmentationSpec = Field(default_factory=AugmentationSpec)
    """How images are resized, cropped and normalised."""

    @field_validator("batch_size", mode="before")
    @classmethod
    def _minus_one_is_the_default(cls, value: Any) -> Any:
        # TAO's deployment specs write -1 for "any".
        return cls.model_fields["batch_size"].default if str(value) == "-1" else value
