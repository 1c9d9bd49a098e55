"""The commands that help to write a spec and to look at its data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dino_extend
from dino_extend.cli.arguments import CheckpointPath, Classes, OptionalSpecPath, OutputFile, Overrides, SpecPath


def init(
    checkpoint: CheckpointPath,
    data: Annotated[Path, Argument(metavar="DATA", help="A dataset's folder, or its training annotations.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")] = Path("train.yaml"),
    classes: Classes = None,
) -> None:
    """Write a working spec for a checkpoint and a dataset."""
    print(dino_extend.init(checkpoint, data, output=output, classes=classes))


def spec(
    overrides: Overrides = None,
    source: OptionalSpecPath = None,
    schema: Annotated[bool, Option("--schema", help="Print a JSON Schema for editors.")] = False,
) -> None:
    """Print a commented starting spec or, with -e, every value of a spec."""
    print(dino_extend.spec_text(source, overrides or (), schema=schema).rstrip("\n"))


def preview(
    spec: SpecPath,
    overrides: Overrides = None,
    output: OutputFile = None,
    count: Annotated[int, Option(metavar="N", min=1, help="How many samples to draw.")] = 12,
) -> None:
    """Draw a sheet of augmented training samples with their boxes."""
    print(dino_extend.preview(spec, overrides or (), output=output, count=count))


def view(
    spec: SpecPath,
    overrides: Overrides = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="CKPT", help="The new model. By default, the one that this spec trained.")
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The App's port.")] = 5151,
) -> None:
    """Open the FiftyOne App on labels and predictions, forgotten objects first."""
    dino_extend.view(spec, overrides or (), checkpoint=checkpoint, port=port, wait=True)
