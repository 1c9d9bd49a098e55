"""The command that makes labels."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dino_extend
from dino_extend.cli.options import AddOns, Classes, parsed
from dino_extend.core.pairs import read_thresholds


def label(
    images: Annotated[list[Path], Argument(metavar="IMAGES", help="Images, or folders of them.")],
    text: Annotated[
        list[str] | None, Option(metavar="NAME", help="A class to label, or NAME=PHRASE. Repeat for more.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A new COCO file.")] = Path("labels.json"),
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="An open-vocabulary detector's hub id or folder, or a trained checkpoint. By default, OWLv2.",
        ),
    ] = None,
    add_ons: AddOns = None,
    labels: Annotated[
        Path | None, Option(metavar="PATH", help="Labels to keep and add to: a COCO file or a folder of label files.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        Option(metavar="SCORE", help="The lowest score of a label, or NAME=SCORE for each class to set."),
    ] = None,
    classes: Classes = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="The factory or Keras file of a checkpoint with your own backbone.")
    ] = None,
) -> None:
    """Label images with a model, from class names or a checkpoint."""
    result = dino_extend.label(
        images,
        text or (),
        output=output,
        model=model,
        add_ons=add_ons or (),
        labels=labels,
        threshold=parsed(read_thresholds, threshold, "--threshold"),
        classes=classes,
        backbone=backbone,
    )
    print(result)
