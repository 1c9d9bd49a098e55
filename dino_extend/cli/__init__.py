"""The `dino-extend` command: arguments and printing only. The API is imported when a command runs."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from dino_extend.cli import deploying, labelling, preparing, running, training
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.memory import is_out_of_memory

_SAVE_MEMORY = "Free some, or lower the batch size, the input size or dataset.workers."

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker, and shows brackets as typed
    context_settings={"help_option_names": ["-h", "--help"]},
)


for _command in (
    training.demo,
    labelling.label,
    preparing.inspect,
    preparing.remap,
    preparing.init,
    preparing.spec,
    preparing.validate,
    preparing.preview,
    training.train,
    training.tune,
    preparing.combine,
    running.evaluate,
    running.inference,
    training.compare,
    training.view,
    deploying.export,
    deploying.verify,
    deploying.gen_trt_engine,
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
    except Exception as error:
        if is_out_of_memory(error):
            cause = str(error).strip().partition("\n")[0][:200]
            sys.exit(_failed(f"Ran out of memory{f' ({cause})' if cause else ''}. {_SAVE_MEMORY}"))
        if isinstance(error, DinoExtendError | OSError):
            sys.exit(_failed(str(error)))
        raise


def _failed(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 1
