"""The command that makes labels."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

import dino_extend
from dino_extend.cli.options import AddOns, Classes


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
        threshold=_thresholds(threshold or []),
        classes=classes,
        backbone=backbone,
    )
    print(result)


def _thresholds(entries: list[str]) -> float | dict[str, float] | None:
    usage = BadParameter(f"{', '.join(entries)}: give one SCORE, or NAME=SCORE by class.", param_hint="--threshold")
    try:
        scores = {name: float(score) for name, _, score in (entry.rpartition("=") for entry in entries)}
    except ValueError:
        raise usage from None
    if "" in scores and len(entries) > 1:
        raise usage
    return scores.get("", scores or None)
