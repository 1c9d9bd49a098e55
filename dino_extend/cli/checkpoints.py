"""The commands that work on a checkpoint alone."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

import dino_extend
from dino_extend.cli.arguments import CheckpointPath, Classes


def inspect(checkpoint: CheckpointPath, classes: Classes = None) -> None:
    """Show a checkpoint's family, architecture and classes."""
    print(dino_extend.inspect(checkpoint, classes=classes))


def remap(
    checkpoint: CheckpointPath,
    add_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to add. Repeat for more.")] = None,
    init_from: Annotated[str | None, Option(metavar="CLASS", help="Start the new rows from this class's.")] = None,
    rename_class: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="A class to rename. Repeat for more.")
    ] = None,
    drop_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to drop. Repeat for more.")] = None,
    classes: Classes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write. By default, a new file beside CKPT.")
    ] = None,
) -> None:
    """Add, rename or drop classes, in a copy of a checkpoint."""
    result = dino_extend.remap(
        checkpoint,
        add_class or (),
        output=output,
        classes=classes,
        init_from=init_from,
        rename_class=_renames(rename_class or []) or None,
        drop_class=drop_class or (),
    )
    print(result)


def _renames(pairs: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for pair in pairs:
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new:
            raise BadParameter(f"{pair!r} is not of the form OLD=NEW.", param_hint="--rename-class")
        if renames.setdefault(old, new) != new:
            raise BadParameter(f"{old!r} is given two new names. Keep one.", param_hint="--rename-class")
    return renames
