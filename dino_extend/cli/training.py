"""The commands that train, and that judge the result."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import dino_extend
from dino_extend.cli.options import AddOns, Overrides, SpecPath


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")] = Path("demo-results"),
) -> None:
    """Add a class to a tiny detector; needs no download or GPU."""
    print(dino_extend.demo(output))


def train(spec: SpecPath, overrides: Overrides = None, add_ons: AddOns = None) -> None:
    """Train or resume; exit 1 if a class is lost or not learnt."""
    result = dino_extend.train(spec, overrides or (), add_ons=add_ons or ())
    print(result)
    raise Exit(0 if result.ok else 1)


def tune(spec: SpecPath, overrides: Overrides = None, add_ons: AddOns = None) -> None:
    """Search for the best training settings, or resume a search."""
    result = dino_extend.tune(spec, overrides or (), add_ons=add_ons or ())
    print(result)
    raise Exit(0 if result.ok else 1)


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The checkpoint from before.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The checkpoint from after.")],
    spec: SpecPath,
    overrides: Overrides = None,
    add_ons: Annotated[
        list[str] | None, Option("--add-on", metavar="FILE", help="An add-on to apply to NEW. Repeat for more.")
    ] = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", min=0, help="Exit 1 if an old class loses more AP points than this.")
    ] = None,
) -> None:
    """Show what each class gained or lost between two checkpoints."""
    result = dino_extend.compare(old, new, spec, overrides or (), add_ons=add_ons or (), max_drop=max_drop)
    print(result)
    raise Exit(0 if result.ok else 1)


def view(
    spec: SpecPath,
    overrides: Overrides = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="CKPT", help="The new model. By default, the one that this spec trained.")
    ] = None,
    add_ons: Annotated[
        list[str] | None,
        Option("--add-on", metavar="FILE", help="An add-on for CKPT or else the starting model. Repeat for more."),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The App's port.")] = 5151,
) -> None:
    """Open the FiftyOne App on labels and predictions, forgotten objects first."""
    dino_extend.view(spec, overrides or (), checkpoint=checkpoint, add_ons=add_ons or (), port=port, wait=True)
