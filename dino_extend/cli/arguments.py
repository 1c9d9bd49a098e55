"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
        help="The checkpoint's class names from row 0: a file, a comma list, 'peoplenet' or 'coco'. "
        "By default, those that it stores, or labels.txt beside it.",
    ),
]
OutputFolder = Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Where to write.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Where to write.")]
