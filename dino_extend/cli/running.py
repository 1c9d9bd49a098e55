"""The commands that run a model on images."""

from functools import partial
from typing import Annotated

from typer import Argument, BadParameter, Option

import dino_extend
from dino_extend.cli.options import Classes, OptionalSpecPath, OutputFolder, Overrides, SpecPath


def evaluate(spec: SpecPath, overrides: Overrides = None) -> None:
    """Measure a checkpoint's or an ONNX file's AP, class by class."""
    print(dino_extend.evaluate(spec, overrides or ()))


def inference(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="CKPT IMAGES",
            help="A checkpoint or ONNX file, then images or folders. With -e, KEY=VALUE changes to the spec instead.",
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
    """Detect objects; write annotated images and labels."""
    arguments = arguments or []
    run = partial(dino_extend.inference, output=output, threshold=threshold, classes=classes, backbone=backbone)
    if spec:
        result = run(spec, arguments)
    elif len(arguments) >= 2:
        result = run(checkpoint=arguments[0], images=arguments[1:])
    else:
        raise BadParameter("give a checkpoint and then images, or -e SPEC.")
    print(result)
