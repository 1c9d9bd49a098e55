"""The command that adds classes in one step."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import dino_extend
from dino_extend.cli.options import AddOns, Classes, Decisions, parsed
from dino_extend.core.pairs import read_merges, read_phrases


def add(
    model: Annotated[str, Argument(metavar="MODEL", help="The detector: a file, a transformers folder or a hub id.")],
    data: Annotated[
        list[Path] | None, Argument(metavar="DATA", help="Labelled images: a dataset's folder, or its annotations.")
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier one to train on in.")
    ] = Path("added"),
    text: Annotated[
        list[str] | None, Option(metavar="NAME", help="A class to add by name, or NAME=PHRASE. Repeat for more.")
    ] = None,
    fast: Annotated[
        bool, Option("--fast", help="Train a light add-on, which adds little to the model's time.")
    ] = False,
    crops: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Example crops, with a subfolder for each class.")
    ] = None,
    replay: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Images or video of usual scenes, without the new classes.")
    ] = None,
    unlabelled: Annotated[
        list[Path] | None, Option(metavar="PATH", help="With --fast: more images or video that may show them.")
    ] = None,
    decisions: Decisions = None,
    merge: Annotated[
        list[str] | None, Option(metavar="A,B=NAME", help="Names in the data that make one class. Repeat for more.")
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name in the data to leave out. Repeat for more.")
    ] = None,
    classes: Classes = None,
    add_ons: AddOns = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A change to the spec. Repeat for more.")
    ] = None,
) -> None:
    """Add classes to a detector, from labelled images or a name."""
    result = dino_extend.add(
        model,
        data,
        output=output,
        text=parsed(read_phrases, text, "--text"),
        fast=fast,
        crops=crops,
        replay=replay,
        unlabelled=unlabelled,
        decisions=decisions,
        merge=parsed(read_merges, merge, "--merge"),
        ignore=ignore or (),
        classes=classes,
        add_ons=add_ons or (),
        overrides=overrides or (),
    )
    print(result)
    raise Exit(0 if result.ok else 1)
