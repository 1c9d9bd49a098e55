"""The arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, BadParameter, Option

from dino_extend.core.errors import DinoExtendError

T = TypeVar("T")

_SPEC = Option(
    "-e", "--experiment_spec", "--experiment_spec_file", metavar="SPEC", help="The experiment spec, a YAML file."
)

SpecPath = Annotated[Path, _SPEC]
OptionalSpecPath = Annotated[Path | None, _SPEC]
Overrides = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Changes to the spec, such as train.num_epochs=12.")
]
CheckpointPath = Annotated[Path, Argument(metavar="CKPT", help="The checkpoint.")]
Classes = Annotated[
    str | None,
    Option(
        metavar="NAMES",
        help="The checkpoint's class names from class id 0: a file, a comma list, 'peoplenet' or 'coco'. "
        "By default, those that it stores, or labels.txt beside it.",
    ),
]
InputSize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The size that the model was trained at: a short side (256), with a cap on the long side (256,448), "
        "or a width and height (960x544). By default, the one that the checkpoint stores.",
    ),
]
OutputFolder = Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Where to write.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Where to write.")]
AddOns = Annotated[
    list[str] | None, Option("--add-on", metavar="FILE", help="An add-on's file or hub id. Repeat for more.")
]
Decisions = Annotated[
    list[Path] | None, Option(metavar="FILE", help="Decisions saved from a review's page. Repeat for more.")
]


def parsed(read: Callable[[list[str] | None], T], entries: list[str] | None, option: str) -> T:
    """A malformed entry is wrong usage."""
    try:
        return read(entries)
    except DinoExtendError as error:
        raise BadParameter(str(error), param_hint=option) from None
