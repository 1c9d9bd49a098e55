"""The command that shows what to fix and label next."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dino_extend
from dino_extend.cli.options import AddOns, Classes, Decisions, parsed
from dino_extend.core.pairs import read_merges


def review(
    model: Annotated[
        str, Argument(metavar="MODEL", help="The detector: a file, a transformers folder, a hub id or an ONNX file.")
    ],
    data: Annotated[
        list[Path], Argument(metavar="DATA", help="Labelled images: a dataset's folder, or its annotations.")
    ],
    pool: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Unlabelled images or video to choose from. Repeat for more.")
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or that of an earlier review.")
    ] = Path("review"),
    count: Annotated[int, Option(metavar="N", help="How many of the pool's images to choose.")] = 20,
    unseen: Annotated[
        bool, Option("--unseen", help="The model trained on none of DATA, so all of it can show its mistakes.")
    ] = False,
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
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A spec key to set. Repeat for more.")
    ] = None,
) -> None:
    """Show a model's mistakes, suspect labels and what to label next, on one page."""
    result = dino_extend.review(
        model,
        data,
        pool=pool,
        output=output,
        count=count,
        unseen=unseen,
        decisions=decisions,
        merge=parsed(read_merges, merge, "--merge"),
        ignore=ignore or (),
        classes=classes,
        add_ons=add_ons or (),
        overrides=overrides or (),
    )
    print(result)
