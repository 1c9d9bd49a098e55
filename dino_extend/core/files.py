"""Atomic file writes, and the `status.json` log."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

from dino_extend.core.display import is_main_process
from dino_extend.core.errors import DinoExtendError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` only if the block succeeds, so readers never see a partial file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise DinoExtendError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file of that name is unchanged. "
            "Free some space or choose a folder that you can write to."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def refuse_to_overwrite(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, under any name."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise DinoExtendError(f"{output} is an input, and inputs are never overwritten. Choose another output path.")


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
