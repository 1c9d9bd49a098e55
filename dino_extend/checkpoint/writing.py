"""Writing a weights file."""

from pathlib import Path
from typing import Any

import torch

from dino_extend.files import atomic_write


def save_contents(contents: dict[str, Any], path: str | Path) -> None:
    """An atomic `torch.save`."""
    with atomic_write(Path(path)) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # When a write fails, PyTorch's attempt to close the archive hides the cause behind an error of its own.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
