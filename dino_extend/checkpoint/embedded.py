"""A checkpoint inside another, as the one tensor of an add-on."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from dino_extend.checkpoint.files import CHECKPOINT_SUFFIXES, is_add_on_file
from dino_extend.checkpoint.layouts.transformers import CONFIG, folder_of
from dino_extend.checkpoint.store import Checkpoint, file_contents, open_checkpoint
from dino_extend.core.errors import DinoExtendError
from dino_extend.spec.base import is_hub_id

_KEY = "checkpoint"


def is_detector(path: Path) -> bool:
    """Whether something that was given as an add-on is a whole model."""
    path = path.expanduser()
    is_model_file = path.suffix.lower() in (*CHECKPOINT_SUFFIXES, ".onnx") and path.is_file()
    return not is_add_on_file(path) and (
        is_model_file or ((folder_of(path) or path) / CONFIG).is_file() or is_hub_id(path)
    )


def embedded(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The bytes of its file, so that it needs no format of its own, whatever its family."""
    torch.save(file_contents(checkpoint), file := io.BytesIO())
    return {_KEY: torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()}


def open_embedded(tensors: Mapping[str, Tensor], title: str) -> Checkpoint:
    """As safely as any other checkpoint."""
    with TemporaryDirectory() as folder:
        try:
            tensors[_KEY].numpy().tofile(path := Path(folder) / "detector.pth")
            return replace(open_checkpoint(path), path=None)
        except (KeyError, TypeError, DinoExtendError) as error:
            raise DinoExtendError(
                f"{title} is damaged: its detector cannot be read. Combine the models again."
            ) from error
