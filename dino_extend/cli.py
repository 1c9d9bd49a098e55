"""The `dino-extend` command: arguments and printing only. The API is imported when a command runs."""

import io
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, BadParameter, Exit, Option

import dino_extend
from dino_extend.core.errors import DinoExtendError

_SPEC = Option(
    "-e", "--experiment_spec", "--experiment_spec_file", metavar="SPEC", help="The experiment spec, a YAML file."
)

SpecPath = Annotated[Path, _SPEC]
OptionalSpecPath = Annotated[Path | None, _SPEC]
Overrides = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", help="Changes to the spec, such as train.num_epochs=12.")
]
CheckpointPath = Annotated[Path, Argument(metavar="CKPT", help="The checkpoint.")]
Classes = Annotated[
    str | None,
    Option(
        metavar="NAMES",
        help="The checkpoint's class names from class id 0: a file, a comma list, 'peoplenet' or 'coco'. "
        "By default, those that it stores, or labels.txt beside it.",
    ),
]
InputSize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The size that the model was trained at: a short side (256), with a cap on the long side (256,448), "
        "or a width and height (960x544). By default, the one that the checkpoint stores.",
    ),
]
OutputFolder = Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Where to write.")]
OutputFile = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Where to write.")]


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker, and shows brackets as typed
    context_settings={"help_option_names": ["-h", "--help"]},
)


def inspect(checkpoint: CheckpointPath, classes: Classes = None) -> None:
    """Show a checkpoint's family, architecture, input size and classes."""
    print(dino_extend.inspect(checkpoint, classes=classes))


def remap(
    checkpoint: CheckpointPath,
    add_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to add. Repeat for more.")] = None,
    init_from: Annotated[str | None, Option(metavar="CLASS", help="Start the new classes from this one.")] = None,
    rename_class: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="A class to rename. Repeat for more.")
    ] = None,
    drop_class: Annotated[list[str] | None, Option(metavar="NAME", help="A class to drop. Repeat for more.")] = None,
    classes: Classes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write. By default, a new file beside CKPT.")
    ] = None,
    input_size: InputSize = None,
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
        input_size=input_size,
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


def init(
    checkpoint: CheckpointPath,
    data: Annotated[Path, Argument(metavar="DATA", help="A dataset's folder, or its training annotations.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")] = Path("train.yaml"),
    classes: Classes = None,
    input_size: InputSize = None,
) -> None:
    """Write a working spec for a checkpoint and a dataset."""
    print(dino_extend.init(checkpoint, data, output=output, classes=classes, input_size=input_size))


def spec(
    overrides: Overrides = None,
    source: OptionalSpecPath = None,
    schema: Annotated[bool, Option("--schema", help="Print a JSON Schema for editors.")] = False,
) -> None:
    """Print a commented starting spec or, with -e, every value of a spec."""
    print(dino_extend.spec_text(source, overrides or (), schema=schema).rstrip("\n"))


def preview(
    spec: SpecPath,
    overrides: Overrides = None,
    output: OutputFile = None,
    count: Annotated[int, Option(metavar="N", min=1, help="How many samples to draw.")] = 12,
) -> None:
    """Draw a sheet of augmented training samples with their boxes."""
    print(dino_extend.preview(spec, overrides or (), output=output, count=count))


def view(
    spec: SpecPath,
    overrides: Overrides = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="CKPT", help="The new model. By default, the one that this spec trained.")
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The App's port.")] = 5151,
) -> None:
    """Open the FiftyOne App on labels and predictions, forgotten objects first."""
    dino_extend.view(spec, overrides or (), checkpoint=checkpoint, port=port, wait=True)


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
        Path | None, Option(metavar="DIR", help="Write copies of the annotations with the model's class ids.")
    ] = None,
) -> None:
    """Check a spec, its data and its checkpoint; exit 1 on errors."""
    with redirect_stdout(sys.stderr):  # whatever a library prints stays out of the report
        report = dino_extend.validate(spec, overrides or (), write_fixed=write_fixed)
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    raise Exit(0 if report.ok else 1)


def train(spec: SpecPath, overrides: Overrides = None) -> None:
    """Train, or resume from the latest checkpoint."""
    print(dino_extend.train(spec, overrides or ()))


def tune(spec: SpecPath, overrides: Overrides = None) -> None:
    """Search for the best training settings, or resume a search."""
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


def export(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="CKPT KEY=VALUE", help="A checkpoint, unless the spec names it; then changes to the spec."),
    ] = None,
    spec: OptionalSpecPath = None,
    output: OutputFile = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="Images to check the export on.")] = None,
    plugin: Annotated[bool, Option("--plugin", help="Use TensorRT's deformable-attention plugin.")] = False,
    fp16: Annotated[bool, Option("--fp16", help="Compute in half precision.")] = False,
    classes: Classes = None,
) -> None:
    """Write a checked ONNX file, with DeepStream's files beside it."""
    overrides = list(arguments or ())
    # Lightning puts an equals sign in its checkpoints' names.
    names_a_file = bool(overrides) and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    checkpoint = overrides.pop(0) if names_a_file else None
    if not (checkpoint or spec):
        raise BadParameter("give a checkpoint, or -e SPEC.")
    switches = {"plugin": plugin or None, "fp16": fp16 or None}  # a flag that is absent leaves it to the spec
    print(
        dino_extend.export(
            spec, overrides, checkpoint=checkpoint, output=output, images=images, classes=classes, **switches
        )
    )


def verify(
    checkpoint: CheckpointPath,
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX file or a TensorRT engine.")],
    spec: SpecPath,
    overrides: Overrides = None,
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


for _command in (
    demo,
    inspect,
    remap,
    init,
    spec,
    validate,
    preview,
    train,
    tune,
    evaluate,
    inference,
    compare,
    view,
    export,
    verify,
    gen_trt_engine,
):
    app.command(_command.__name__)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata  # slow to import, and `--help` does not need it

        try:
            print("dino-extend", metadata.version("dino-extend"))
        except metadata.PackageNotFoundError:
            print("dino-extend, run from a checkout that is not installed")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Add classes to a trained DINO detector without catastrophic forgetting."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: with 1 after a problem, 2 after wrong usage, and 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="dino-extend")
    except (DinoExtendError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
