"""The commands that run a model."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

import dino_extend
from dino_extend.cli.arguments import Classes, OptionalSpecPath, OutputFolder, Overrides, SpecPath


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")] = Path("demo-results"),
) -> None:
    """Add a class to a tiny detector; needs no download or GPU."""
    print(dino_extend.demo(output))


def validate(
    spec: SpecPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    write_fixed: Annotated[
        Path | None, Option(metavar="DIR", help="Write copies of the annotations whose ids are the model's rows.")
    ] = None,
) -> None:
    """Check a spec, its data and its checkpoint; exit 1 on errors."""
    with redirect_stdout(sys.stderr):  # whatever a library prints stays out of the report
        report = dino_extend.validate(spec, overrides or (), write_fixed=write_fixed)
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    raise Exit(0 if report.ok else 1)


def train(spec: SpecPath, overrides: Overrides = None) -> None:
    """Train, or go on from the latest checkpoint."""
    print(dino_extend.train(spec, overrides or ()))


def tune(spec: SpecPath, overrides: Overrides = None) -> None:
    """Search for the best training settings, or go on with a search."""
    result = dino_extend.tune(spec, overrides or ())
    print(result)
    raise Exit(0 if result.ok else 1)


def evaluate(spec: SpecPath, overrides: Overrides = None) -> None:
    """Measure a checkpoint's or an ONNX file's AP, class by class."""
    print(dino_extend.evaluate(spec, overrides or ()))


def inference(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="CKPT IMAGES",
            help="A checkpoint or ONNX file, then pictures or folders. With -e, KEY=VALUE changes to the spec instead.",
        ),
    ] = None,
    spec: OptionalSpecPath = None,
    output: OutputFolder = None,
    threshold: Annotated[float | None, Option(metavar="SCORE", min=0, max=1, help="The lowest score to keep.")] = None,
    classes: Classes = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="The factory or Keras file of a checkpoint with your own backbone.")
    ] = None,
) -> None:
    """Detect objects; write annotated pictures and labels."""
    arguments = arguments or []
    run = partial(dino_extend.inference, output=output, threshold=threshold, classes=classes, backbone=backbone)
    if spec:
        result = run(spec, arguments)
    elif len(arguments) >= 2:
        result = run(checkpoint=arguments[0], images=arguments[1:])
    else:
        raise BadParameter("give a checkpoint and then pictures, or -e SPEC.")
    print(result)


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The checkpoint from before.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The checkpoint from after.")],
    spec: SpecPath,
    overrides: Overrides = None,
    max_drop: Annotated[
        float | None, Option(metavar="POINTS", min=0, help="Exit 1 if an old class loses more AP points than this.")
    ] = None,
) -> None:
    """Show what each class gained or lost between two checkpoints."""
    result = dino_extend.compare(old, new, spec, overrides or (), max_drop=max_drop)
    print(result)
    raise Exit(0 if result.ok else 1)
