"""The commands that run a model on images."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import dino_extend
from dino_extend.cli.options import AddOns, Classes, OptionalSpecPath, OutputFolder, Overrides, SpecPath


def evaluate(spec: SpecPath, overrides: Overrides = None, add_ons: AddOns = None) -> None:
    """Measure a checkpoint's or an ONNX file's AP, class by class."""
    print(dino_extend.evaluate(spec, overrides or (), add_ons=add_ons or ()))


def _threshold(text: str) -> float | str:
    if text == "suggested":
        return text
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise BadParameter(f"{text} is not in the range 0 to 1, nor 'suggested'.")


def inference(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="CKPT IMAGES",
            help="A checkpoint or ONNX file, then images, videos or folders. With -e, KEY=VALUE changes instead.",
        ),
    ] = None,
    spec: OptionalSpecPath = None,
    output: OutputFolder = None,
    threshold: Annotated[
        Any,
        Option(
            metavar="SCORE",
            parser=_threshold,
            help="The lowest score to keep, or 'suggested' for those that training stored for each class.",
        ),
    ] = None,
    add_ons: AddOns = None,
    only_class: Annotated[
        list[str] | None, Option(metavar="NAME", help="Keep only this class. Repeat for more.")
    ] = None,
    classes: Classes = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="The factory or Keras file of a checkpoint with your own backbone.")
    ] = None,
    stride: Annotated[int | None, Option(metavar="N", min=1, help="Run on one frame in N of a video.")] = None,
    nms_iou: Annotated[
        float | None, Option(metavar="IOU", min=0, max=1, help="Drop boxes that overlap a better one by more.")
    ] = None,
    tile_size: Annotated[
        str | None, Option(metavar="SIZE", help="For small objects, also run on tiles of this size: 640 or 960x544.")
    ] = None,
    tile_overlap: Annotated[
        float | None, Option(metavar="SHARE", help="How much neighbouring tiles overlap; 0.2 by default.")
    ] = None,
    half: Annotated[bool | None, Option("--half", help="Compute in half precision.")] = None,
) -> None:
    """Detect objects in images and videos; write annotated copies."""
    arguments = arguments or []
    run = partial(dino_extend.inference, output=output, threshold=threshold, classes=classes, backbone=backbone)
    options = {"stride": stride, "nms_iou": nms_iou, "tile_size": tile_size, "tile_overlap": tile_overlap}
    given: dict[str, Any] = {name: value for name, value in (options | {"half": half}).items() if value is not None}
    run = partial(run, add_ons=add_ons or (), only_classes=only_class or (), **given)
    if spec:
        result = run(spec, arguments)
    elif len(arguments) >= 2:
        result = run(checkpoint=arguments[0], images=arguments[1:])
    else:
        raise BadParameter("give a checkpoint and then images, or -e SPEC.")
    print(result)
