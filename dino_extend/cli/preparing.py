"""The commands that come before training."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import dino_extend
from dino_extend.cli.options import (
    AddOns,
    CheckpointPath,
    Classes,
    InputSize,
    OptionalSpecPath,
    OutputFile,
    Overrides,
    SpecPath,
    parsed,
)
from dino_extend.core.pairs import read_merges, read_renames, read_replacements


def inspect(
    checkpoint: CheckpointPath,
    classes: Classes = None,
    every_class: Annotated[bool, Option("--all", help="List every class, even of more than 100.")] = False,
    add_ons: AddOns = None,
) -> None:
    """Show a model's or an add-on's family, architecture, input size and classes."""
    result = dino_extend.inspect(checkpoint, classes=classes, add_ons=add_ons or ())
    print(result.full_text() if every_class else result)


def remap(
    checkpoint: CheckpointPath,
    add_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to add. Repeat for more.")] = None,
    init_from: Annotated[str | None, Option(metavar="CLASS", help="Start the new classes from this one.")] = None,
    rename_class: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="A class to rename. Repeat for more.")
    ] = None,
    drop_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to drop. Repeat for more.")] = None,
    keep_class: Annotated[
        list[str] | None, Option(metavar="NAME", help="A class to keep; the rest are dropped. Repeat for more.")
    ] = None,
    merge_class: Annotated[
        list[str] | None, Option(metavar="A,B=NAME", help="Classes to make one of, approximately. Repeat for more.")
    ] = None,
    fresh_classes: Annotated[
        str | None, Option(metavar="NAMES", help="Have only these classes. Those that CKPT has keep their weights.")
    ] = None,
    replace_label: Annotated[
        list[str] | None,
        Option(metavar="NEW=A,B", help="Let an add-on's class remove these labels from its objects. Repeat for more."),
    ] = None,
    add_ons: AddOns = None,
    classes: Classes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write. By default, a new file beside CKPT.")
    ] = None,
    input_size: InputSize = None,
) -> None:
    """Add, rename, merge or drop classes, in a copy of a checkpoint."""
    result = dino_extend.remap(
        checkpoint,
        add_class or (),
        output=output,
        classes=classes,
        init_from=init_from,
        rename_class=parsed(read_renames, rename_class, "--rename-class") or None,
        drop_class=drop_class or (),
        input_size=input_size,
        keep_class=keep_class or (),
        merge_class=parsed(read_merges, merge_class, "--merge-class") or None,
        fresh_classes=fresh_classes,
        replace_label=parsed(read_replacements, replace_label, "--replace-label"),
        add_ons=add_ons or (),
    )
    print(result)


def combine(
    model: Annotated[Path, Argument(metavar="MODEL", help="The base.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .pth file to write, or .onnx for an ONNX base.")
    ],
    files: Annotated[list[str] | None, Argument(metavar="ADD_ON", help="The add-ons' files.")] = None,
    add_ons: AddOns = None,
    classes: Classes = None,
) -> None:
    """Write a model and its add-ons as one file."""
    print(dino_extend.combine(model, [*(files or ()), *(add_ons or ())], output=output, classes=classes))


def init(
    checkpoint: CheckpointPath,
    data: Annotated[Path, Argument(metavar="DATA", help="A dataset's folder, or its training annotations.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")] = Path("train.yaml"),
    classes: Classes = None,
    input_size: InputSize = None,
    fresh_classes: Annotated[
        bool, Option("--fresh-classes", help="Fine-tune to the data's own classes, and drop the checkpoint's others.")
    ] = False,
    add_ons: AddOns = None,
) -> None:
    """Write a working spec for a checkpoint and a dataset."""
    result = dino_extend.init(
        checkpoint,
        data,
        output=output,
        classes=classes,
        input_size=input_size,
        fresh_classes=fresh_classes,
        add_ons=add_ons or (),
    )
    print(result)


def spec(
    overrides: Overrides = None,
    source: OptionalSpecPath = None,
    schema: Annotated[bool, Option("--schema", help="Print a JSON Schema for editors.")] = False,
) -> None:
    """Print a commented starting spec or, with -e, every value of a spec."""
    print(dino_extend.spec_text(source, overrides or (), schema=schema).rstrip("\n"))


def validate(
    spec: SpecPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    write_fixed: Annotated[
        Path | None, Option(metavar="DIR", help="Write copies of the annotations with the model's class ids.")
    ] = None,
    add_ons: AddOns = None,
) -> None:
    """Check a spec, its data and its checkpoint; exit 1 on errors."""
    with redirect_stdout(sys.stderr):  # whatever a library prints stays out of the report
        report = dino_extend.validate(spec, overrides or (), write_fixed=write_fixed, add_ons=add_ons or ())
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    raise Exit(0 if report.ok else 1)


def preview(
    spec: SpecPath,
    overrides: Overrides = None,
    output: OutputFile = None,
    count: Annotated[int, Option(metavar="N", min=1, help="How many samples to draw.")] = 12,
    add_ons: AddOns = None,
) -> None:
    """Draw a sheet of augmented training samples with their boxes."""
    print(dino_extend.preview(spec, overrides or (), output=output, count=count, add_ons=add_ons or ()))
