"""Atomic file writes, and the `status.json` log."""

import json
import math
import os
import re
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

from dino_extend.core.display import is_main_process
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.partial_files import partial_path

_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only if the block succeeds, so readers never see a partial file."""
    with _explained(path), partial_path(path) as partial:
        with _synced(partial) as file:
            yield file
        partial.replace(path)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace all of these files or none. A signal to stop waits until that is over.

    The first is the main file. It leaves first and arrives last, so even a killed process never leaves it beside
    another version of the rest. What such a process leaves hidden is removed by the next write.
    """
    with _stop_signals_held(), ExitStack() as held, ExitStack() as undo:
        _remove_earlier(contents)
        partials = {}
        for path, data in contents.items():
            with _explained(path):
                partials[path] = held.enter_context(partial_path(path))
                with _synced(partials[path]) as file:
                    file.write(data)
        for path in filter(Path.is_file, contents):
            undo.callback(_restore, path)
            with _explained(path):
                path.rename(_earlier(path))
        for path in reversed(partials):
            undo.callback(_remove, path)
            with _explained(path):
                partials[path].replace(path)
        undo.pop_all()
        _remove_earlier(contents)


def _earlier(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.earlier")


def _restore(path: Path) -> None:
    with suppress(FileNotFoundError):
        _earlier(path).rename(path)


def _remove_earlier(paths: Iterable[Path]) -> None:
    """Those of any process."""
    for path in paths:
        for other in path.parent.glob(".*.earlier"):
            if re.fullmatch(rf"\.{re.escape(path.name)}\.[0-9]+\.earlier", other.name):
                _remove(other)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DinoExtendError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file of that name is unchanged. "
            "Free some space or choose a folder that you can write to."
        ) from error


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    """They take effect when the block ends. A signal mask would not do, since any other thread may receive them."""
    received: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)

    with ExitStack() as afterwards:
        afterwards.callback(deliver)
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            for number in _STOP_SIGNALS:
                if (handler := signal.getsignal(number)) is not None:  # one from outside Python cannot be put back
                    afterwards.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: received.append(number))
        yield


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json_text(value, indent))


def json_text(value: object, indent: int | None = 2) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, under any name."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise DinoExtendError(f"{output} is an input, and inputs are never overwritten. Choose another output path.")


def absolute(path: str | Path) -> Path:
    """Links are kept, so that "beside the checkpoint" means beside the name that the user gave."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def shortest(path: Path) -> str:
    """As a printed command names it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def printable(path: str | Path) -> str:
    """A file name need not be UTF-8, but JSON and HTML must be."""
    return os.fsencode(path).decode(errors="replace")


class StatusLog:
    """As a context manager, it writes STARTED, and then SUCCESS or FAILURE. A rerun adds to the file."""

    def __init__(self, folder: str | Path) -> None:
        self.path = Path(folder) / "status.json"

    def write(self, status: str = "RUNNING", message: str | None = None, **fields: Any) -> None:
        if not is_main_process():
            return
        now = datetime.now()
        entry = {
            "date": f"{now.month}/{now.day}/{now.year}",
            "time": f"{now:%H:%M:%S}",
            "status": status,
            "verbosity": "ERROR" if status == "FAILURE" else "INFO",
            **({"message": message} if message else {}),
            **_finite(fields),
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise DinoExtendError(
                f"Cannot write {self.path}: {error.strerror or error}. "
                "Free some space or set results_dir to a folder that you can write to."
            ) from error

    def __enter__(self) -> Self:
        self.write("STARTED")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.write("SUCCESS")
            return
        with suppress(DinoExtendError):  # on a full disk, the first failure is the one to show
            self.write("FAILURE", str(error) or type(error).__name__)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
