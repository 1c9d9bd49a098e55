"""Reads weights files without running code from them, diagnoses files that are not checkpoints, and saves."""

import pickle
import shlex
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from dino_extend.checkpoint import inert_pickle
from dino_extend.core.errors import DinoExtendError, OutOfMemoryError
from dino_extend.core.files import atomic_write
from dino_extend.core.memory import reading

CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt")
ADD_ON_KEY = "dino_extend_add_on"  # in the header of an add-on's safetensors file
MAX_FILE_BYTES = 32 * 2**30

_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_ENCRYPTED = (
    "is an encrypted TAO model, which only TAO can open with its key: use the unencrypted, trainable .pth instead"
)
_EXPORTED = "cannot be edited or trained: use the trainable .pth that it was exported from"
_BY_SUFFIX = {
    ".tlt": _ENCRYPTED,
    ".etlt": _ENCRYPTED,
    ".onnx": "is an ONNX model, which opens only as a detector, and only if its name ends in .onnx",
    ".engine": f"is a TensorRT engine, which {_EXPORTED}",
}
_YOLO_EXPORTS = {
    b"cultralytics.nn.tasks\n": "yolo export model={} format=onnx",
    b"cmodels.yolo\n": "python export.py --weights {} --include onnx  # in the repository that trained it",
}
_SEARCHED_BYTES = 2**20


def read_file(path: str | Path, *, mmap: bool = False) -> object:
    """The file's contents on the CPU, with foreign objects turned into plain values.

    With `mmap`, tensors are read from the disk only when they are used.
    """
    path = Path(path)
    start = _first_bytes(path)
    is_safetensors = path.suffix == ".safetensors" and start[8:9] == b"{"
    if not is_safetensors and not start.startswith((_ZIP, _PICKLE)):
        raise DinoExtendError(f"{path} {_what_it_is(path, start)}.")
    _refuse_pickled_yolo(path)
    try:
        with reading(path, f"It needs about {path.stat().st_size / 1e6:,.0f} MB: free some memory, and try again."):
            contents = load_file(path) if is_safetensors else _unpickle(path, mmap and start.startswith(_ZIP))
    except OutOfMemoryError:
        raise
    except Exception as error:  # a damaged file can make the readers raise anything
        raise DinoExtendError(f"{path} {_why_unreadable(path)}.") from error
    if isinstance(contents, dict) and contents.get("state_dict_encrypted"):
        raise DinoExtendError(f"{path} {_ENCRYPTED}.")
    return contents


def is_add_on_file(path: Path) -> bool:
    """By its header, whatever it is called."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return ADD_ON_KEY in (file.metadata() or {})
    return False


def _first_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise DinoExtendError(
                f"{path} is {size / 2**30:.0f} GiB, over the limit of {MAX_FILE_BYTES // 2**30} GiB for a checkpoint: "
                "check that it is the right file."
            )
        with path.open("rb") as file:
            return file.read(64)
    except FileNotFoundError as error:
        raise DinoExtendError(f"The checkpoint {path} does not exist: check the path.") from error
    except OSError as error:
        raise DinoExtendError(f"Cannot read the checkpoint {path} ({error.strerror}): check the path.") from error


def _refuse_pickled_yolo(path: Path) -> None:
    """Told by the modules that its pickle names, which is searched as bytes."""
    start = b""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # a damaged one is explained later
        member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(member) as pickled:
            start = pickled.read(_SEARCHED_BYTES)
    if command := next((command for module, command in _YOLO_EXPORTS.items() if module in start), None):
        raise DinoExtendError(
            f"{path} is a pickled YOLO model, which cannot be opened without running its code. Export it, and give "
            f"{path.with_suffix('.onnx')}:\n  {command.format(shlex.quote(str(path)))}"
        )


def _unpickle(path: Path, mmap: bool) -> object:
    with warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError:
            # Only this error: after others (TorchScript, tar), torch.load would not use our unpickler.
            if _is_torchscript(path):
                raise
        records = torch.load(path, map_location="cpu", weights_only=False, pickle_module=inert_pickle, mmap=mmap)
    return inert_pickle.plain(records)


def _what_it_is(path: Path, start: bytes) -> str:
    if not start:
        return "is empty, probably after a failed download: download or copy it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights: run `git lfs pull` in its repository"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page saved in place of the weights: download it again, from the file's direct link"
    suffix = ".onnx" if start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x3a") else path.suffix.lower()
    return _BY_SUFFIX.get(suffix, "is not a PyTorch checkpoint: give the detector's .pth file")


def _why_unreadable(path: Path) -> str:
    members = _zip_members(path)
    if _is_torchscript(path):
        return f"is a TorchScript model, which {_EXPORTED}"
    if members and not any(name.endswith("/data.pkl") for name in members):
        return "is a zip archive, not a checkpoint: unpack it and give the .pth file inside"
    return _BY_SUFFIX.get(path.suffix.lower(), "is truncated or damaged: download or copy it again")


def _is_torchscript(path: Path) -> bool:
    return any(name.endswith("constants.pkl") for name in _zip_members(path))


def _zip_members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return []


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
