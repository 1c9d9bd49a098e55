"""The `dino-extend` command: arguments and printing only. The API is imported when a command runs."""

import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from dino_extend.cli import adding, deploying, labelling, preparing, reviewing, running, training
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.memory import is_out_of_memory

_SAVE_MEMORY = "Free some, or lower the batch size, the input size or dataset.workers."

_COMMANDS = {
    "Start with these": (adding.add, reviewing.review, running.inference, deploying.export, training.demo),
    "Models and add-ons": (preparing.inspect, preparing.combine, deploying.share, preparing.remap),
    "Training from a spec": (
        preparing.init,
        preparing.spec,
        preparing.validate,
        preparing.preview,
        training.train,
        training.tune,
    ),
    "Labels and metrics": (labelling.label, running.evaluate, training.compare, training.view),
    "TensorRT and DeepStream": (deploying.gen_trt_engine, deploying.verify),
}


class _Sections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, commands in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(each.__name__, (each.__doc__ or "").partition("\n")[0]) for each in commands])


app = typer.Typer(
    cls=_Sections,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker, and shows brackets as typed
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _section in _COMMANDS.values():
    for _command in _section:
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
    """Add classes to a trained detector without catastrophic forgetting."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit: with 1 after a problem, 2 after wrong usage, 130 after Ctrl-C and 143 after SIGTERM."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_signals():
            app(arguments, prog_name="dino-extend")
    except Exception as error:
        if is_out_of_memory(error):
            cause = str(error).strip().partition("\n")[0][:200]
            sys.exit(_failed(f"Ran out of memory{f' ({cause})' if cause else ''}. {_SAVE_MEMORY}"))
        if isinstance(error, DinoExtendError | OSError):
            sys.exit(_failed(str(error)))
        raise


class _Terminated(SystemExit):
    def __str__(self) -> str:
        return "Stopped by a signal"  # for status.json


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default, SIGTERM and SIGHUP end the process at once, which would leave its partial files."""

    def terminate(number: int, _: object) -> None:
        if not isinstance(sys.exception(), _Terminated):  # wrappers such as `timeout` deliver one signal twice
            raise _Terminated(128 + number)

    with ExitStack() as afterwards:
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
                if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
                    afterwards.callback(signal.signal, number, signal.signal(number, terminate))
        yield


def _failed(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 1
