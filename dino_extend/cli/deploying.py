"""The commands that export a model, and check what is deployed."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

import dino_extend
from dino_extend.cli.options import (
    AddOns,
    CheckpointPath,
    Classes,
    OptionalSpecPath,
    OutputFile,
    OutputFolder,
    Overrides,
    SpecPath,
)


def export(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="CKPT KEY=VALUE", help="A checkpoint, unless the spec names it; then changes to the spec."),
    ] = None,
    spec: OptionalSpecPath = None,
    add_ons: AddOns = None,
    output: OutputFile = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="Images to check the export on.")] = None,
    end_to_end: Annotated[
        bool, Option("--end-to-end", help="For ONNX Runtime: take an image of any size, and give its detections.")
    ] = False,
    deepstream: Annotated[
        bool | None, Option(help="Write the files for TensorRT and DeepStream; by default, for a TAO model.")
    ] = None,
    plugin: Annotated[bool, Option("--plugin", help="Use TensorRT's deformable-attention plugin.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="Compute in half precision.")] = False,
    classes: Classes = None,
) -> None:
    """Write a checked ONNX file, for ONNX Runtime, TensorRT or DeepStream."""
    overrides = list(arguments or ())
    # Lightning puts an equals sign in its checkpoints' names.
    names_a_file = bool(overrides) and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    checkpoint = overrides.pop(0) if names_a_file else None
    if not (checkpoint or spec):
        raise BadParameter("give a checkpoint, or -e SPEC.")
    # A flag that is absent leaves it to the spec.
    switches = {"end_to_end": end_to_end or None, "plugin": plugin or None, "fp16": fp16 or None}
    print(
        dino_extend.export(
            spec,
            overrides,
            checkpoint=checkpoint,
            add_ons=add_ons or (),
            output=output,
            images=images,
            classes=classes,
            deepstream=deepstream,
            **switches,
        )
    )


def verify(
    checkpoint: CheckpointPath,
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX file or a TensorRT engine.")],
    spec: SpecPath,
    overrides: Overrides = None,
    add_ons: AddOns = None,
    deepstream_config: Annotated[
        Path | None, Option(metavar="FILE", help="An nvinfer config, whose preprocessing is scored too.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            min=0,
            help="Exit 1 if a class's AP differs by more; 1 by default. A class with under 20 boxes is allowed more, "
            "and the fixed input size may cost five times as much.",
        ),
    ] = None,
    output: OutputFolder = None,
) -> None:
    """Compare a deployed model with its checkpoint, and find the cause of any difference."""
    result = dino_extend.verify(
        checkpoint,
        model,
        spec,
        overrides or (),
        add_ons=add_ons or (),
        deepstream_config=deepstream_config,
        tolerance=tolerance,
        output=output,
    )
    print(result)
    raise Exit(0 if result.ok else 1)


def gen_trt_engine(spec: SpecPath, overrides: Overrides = None) -> None:
    """Build a TensorRT engine and verify it; needs a GPU."""
    result = dino_extend.gen_trt_engine(spec, overrides or ())
    print(result)
    raise Exit(0 if result.ok else 1)
