"""Where pictures and their annotations are."""

from typing import Literal

from pydantic import Field

from dino_extend.spec.base import AbsolutePath, ClassNames, CommaList, OneOrMore, Section


class DataSource(Section):
    """A folder of pictures and its annotations."""

    image_dir: AbsolutePath
    """The folder of pictures."""
    json_file: AbsolutePath | None = None
    """The annotations, as a COCO file."""
    label_dir: AbsolutePath | None = None
    """The annotations, as a folder of Pascal VOC, YOLO or KITTI files."""
    format: Literal["coco", "voc", "yolo", "kitti"] | None = None
    """The annotations' format. Unset: told from the files."""
    class_names: ClassNames | None = None
    """The names of YOLO's class numbers: a file or a list."""
    labelled_classes: CommaList[str] | None = None
    """The classes that these pictures were labelled for. Unset: those that have boxes here."""
    incomplete_classes: CommaList[str] = Field(default=[])
    """Classes of which only some objects have a box here."""


class InferenceSources(Section):
    """The pictures that `inference` runs on."""

    image_dir: OneOrMore[AbsolutePath] = Field(default=[])
    """One or more folders of pictures."""
    classmap: AbsolutePath | None = None
    """TAO's file of class names, whose first line is row 1."""
