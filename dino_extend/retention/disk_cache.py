"""The cache on disk: tensors, keyed by the content that they were computed from."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import safetensors.torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.spec import Spec

FORMAT_VERSION = 1  # part of every key, so an entry of another version is never found
RESERVED_BYTES = 2 * 10**9  # left free on the disk, for checkpoints


def content_key(*parts: object) -> str:
    """Bytes and memory views count by their content, and all else by its repr."""
    digest = hashlib.sha256()
    for part in (FORMAT_VERSION, *parts):
        digest.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
    return digest.hexdigest()


def cache_folder(spec: Spec) -> Path:
    return spec.train.retention.cache_dir or spec.results_dir / "cache"


class Cache:
    """One memory-mapped safetensors file per entry, so an interrupted pass keeps what it had done.

    What does not fit on the disk is not stored. With no folder, nothing is.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._full_for: set[str] = set()  # the kinds of which an entry did not fit

    def get(self, kind: str, key: str) -> dict[str, Tensor] | None:
        try:
            return safetensors.torch.load_file(self._path(self.folder, kind, key)) if self.folder else None
        except (OSError, SafetensorError):  # absent or damaged, and computed again either way
            return None

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None or kind in self._full_for:
            return
        contents = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
        if len(contents) <= self.room():
            with suppress(DinoExtendError):
                with atomic_write(self._path(self.folder, kind, key)) as file:
                    file.write(contents)
                return
        if not self._full_for:
            notice(
                f"The cache in {self.folder} is full or read-only, so the rest is computed whenever it is needed. "
                "The results are the same. To save that time, set train.retention.cache_dir to a disk with room."
            )
        self._full_for.add(kind)

    @contextmanager
    def locked(self, kind: str, key: str) -> Iterator[None]:
        """Makes other processes wait for this entry, where the folder takes a lock."""
        with ExitStack() as held:
            if self.folder:
                with suppress(OSError, NotImplementedError):
                    held.enter_context(FileLock(self._path(self.folder, kind, key).with_suffix(".lock")))
            yield

    @contextmanager
    def temporary(self) -> Iterator["Cache"]:
        """Another on the same disk, which is deleted afterwards."""
        folder = self.folder and self.folder / f"temporary_{uuid4().hex}"
        try:
            yield Cache(folder)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def room(self) -> int:
        """In bytes."""
        if self.folder is None:
            return 0
        existing = next(filter(os.path.exists, (self.folder, *self.folder.parents)))
        return max(0, shutil.disk_usage(existing).free - RESERVED_BYTES)

    @staticmethod
    def _path(folder: Path, kind: str, key: str) -> Path:
        return folder / kind / f"{key}.safetensors"
