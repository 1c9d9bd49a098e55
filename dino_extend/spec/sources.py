"""Where pictures and their annotations are."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from dino_extend.fiftyone_bridge.stages import is_collection, source_keys
from dino_extend.spec.base import AbsolutePath, ClassNames, CommaList, OneOrMore, Section

_FILE_KEYS = ("json_file", "label_dir", "format", "class_names")
_FIFTYONE_KEYS = ("label_field", "saved_view", "tags", "stages")


def with_named_samples(value: Any) -> Any:
    """A FiftyOne dataset or view, alone or under `fiftyone`, as the keys that name it. Anything else is unchanged."""
    if is_collection(value):
        return source_keys(value)
    if isinstance(value, Mapping) and is_collection(value.get("fiftyone")):
        return {**value, **source_keys(value["fiftyone"])}
    return value


class DataSource(Section):
    """A folder of pictures and its annotations, or a FiftyOne dataset."""

    image_dir: AbsolutePath | None = None
    """The folder of pictures. A FiftyOne dataset needs it only if its pictures have moved."""
    json_file: AbsolutePath | None = None
    """The annotations, as a COCO file."""
    label_dir: AbsolutePath | None = None
    """The annotations, as a folder of Pascal VOC, YOLO or KITTI files."""
    format: Literal["coco", "voc", "yolo", "kitti"] | None = None
    """The annotations' format. Unset: told from the files."""
    class_names: ClassNames | None = None
    """The names of YOLO's class numbers: a file or a list."""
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
    """The classes that these pictures were labelled for. Unset: those that have boxes here."""
    incomplete_classes: CommaList[str] = Field(default=[])
    """Classes of which only some objects have a box here."""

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
    """The pictures that `inference` runs on."""

    image_dir: OneOrMore[AbsolutePath] = Field(default=[])
    """One or more folders of pictures."""
    classmap: AbsolutePath | None = None
    """TAO's file of class names, whose first line is row 1."""
