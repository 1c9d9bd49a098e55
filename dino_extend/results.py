"""TAO's `status.json`: one JSON object a line, for programs that watch a task."""

import json
import math
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from dino_extend.errors import DinoExtendError
from dino_extend.messages import is_main_process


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
