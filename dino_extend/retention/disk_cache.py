"""The cache on disk: tensors, keyed by the content that they were computed from."""

import glob
import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dino_extend.core.display import notice
from dino_extend.core.errors import DinoExtendError
from dino_extend.core.files import atomic_write
from dino_extend.core.partial_files import remove_abandoned
from dino_extend.spec import Spec
from dino_extend.spec.train import CACHE_SIZE_GB

FORMAT_VERSION = 1  # part of every key, so an entry of another version is never found
RESERVED_BYTES = 2 * 10**9  # left free on the disk, for checkpoints
RECOUNT_SHARE = 0.02  # of the cap: after writing so much, a process looks at what others have added
_ENTRY = f"{'[0-9a-f]' * 64}.safetensors"  # nothing else in the folder is counted or removed


def content_key(*parts: object) -> str:
    """Bytes and memory views count by their content, and all else by its repr."""
    digest = hashlib.sha256()
    for part in (FORMAT_VERSION, *parts):
        digest.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
    return digest.hexdigest()


def cache_folder(spec: Spec) -> Path:
    return spec.train.retention.cache_dir or spec.results_dir / "cache"


def open_cache(spec: Spec) -> "Cache":
    return Cache(cache_folder(spec), spec.train.retention.cache_size_gb)


class Cache:
    """One memory-mapped safetensors file per entry, so an interrupted pass keeps what it had done.

    Keys come from `content_key`. What does not fit under the cap or on the disk is not stored. With no folder,
    nothing is.
    """

    def __init__(self, folder: Path | None, size_gb: float = CACHE_SIZE_GB) -> None:
        self.folder = folder
        self._cap = _Cap(folder, size_gb * 10**9)
        self._full_for: set[str] = set()  # the kinds of which an entry did not fit

    def get(self, kind: str, key: str) -> dict[str, Tensor] | None:
        """None if the entry is absent or damaged."""
        if self.folder is None:
            return None
        path = self._path(self.folder, kind, key)
        try:
            with safe_open(path, "pt") as file:
                tensors, stated = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        except (OSError, SafetensorError):
            return None
        if stated != _checksum(key, tensors):
            return None
        self._cap.use(path)
        return tensors

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder is None or kind in self._full_for:
            return
        path = self._path(self.folder, kind, key)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        contents = safetensors.torch.save(tensors, _checksum(key, tensors))
        cause, fix = "is full or read-only", "set train.retention.cache_dir to a disk with room"
        if len(contents) <= self._free():
            if self._cap.reserve(path, len(contents)):
                with suppress(DinoExtendError):
                    with atomic_write(path) as file:
                        file.write(contents)
                    return
            else:
                cause, fix = f"has reached {self._cap.limit / 10**9:g} GB", "raise train.retention.cache_size_gb"
        if not self._full_for:
            notice(
                f"The cache in {self._cap.folder} {cause}, so the rest is computed whenever it is needed. "
                f"The results are the same. To save that time, {fix}."
            )
        self._full_for.add(kind)

    def _free(self) -> int:
        if self.folder is None:
            return 0
        existing = next(filter(os.path.exists, (self.folder, *self.folder.parents)))
        return max(0, shutil.disk_usage(existing).free - RESERVED_BYTES)

    @staticmethod
    def _path(folder: Path, kind: str, key: str) -> Path:
        return folder / kind / f"{key}.safetensors"


def _checksum(key: str, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """As a file's metadata."""
    crc = zlib.crc32(key.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return {"crc32": f"{crc:08x}"}


def _matching(folder: Path, pattern: str) -> list[Path]:
    """`Path.glob` would raise if another process removed a subfolder meanwhile."""
    return [folder / name for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207


class _Cap:
    """Keeps a folder's entries within `limit` bytes. A file's modification time is that of its latest use.

    An entry that any process has used since this run began is never removed. A run reads its entries in a cycle, so
    replacing its own would make every one a miss.
    """

    def __init__(self, folder: Path | None, limit: float) -> None:
        self.folder, self.limit = folder, limit
        self._start = time.time()
        self._used: set[Path] = set()
        self._sizes: dict[Path, int] = {}
        self._removable: list[Path] = []  # the least recently used last
        self._total = 0
        self._until_recount = -1.0  # in bytes written

    def use(self, path: Path) -> None:
        if path not in self._used:
            self._used.add(path)
            with suppress(OSError):
                os.utime(path)
            self._make_room(0)  # the cap may have been lowered

    def reserve(self, path: Path, size: int) -> bool:
        """Whether there is room to write this entry."""
        self._used.add(path)
        self._until_recount -= size
        if size > self.limit or not self._make_room(size):
            return False
        self._total += size - self._sizes.get(path, 0)
        self._sizes[path] = size
        return True

    def recount(self) -> None:
        if self.folder is None:
            return
        stats = {}
        for folder in (self.folder, *_matching(self.folder, "*/")):
            remove_abandoned(folder)
        for path in _matching(self.folder, f"*/{_ENTRY}"):
            with suppress(OSError):
                stats[path] = path.stat()
        self._sizes = {path: stat.st_size for path, stat in stats.items()}
        idle = (path for path, stat in stats.items() if path not in self._used and stat.st_mtime < self._start)
        self._removable = sorted(idle, key=lambda path: -stats[path].st_mtime)
        self._total, self._until_recount = sum(self._sizes.values()), RECOUNT_SHARE * self.limit

    def _make_room(self, size: int) -> bool:
        if self._until_recount < 0:
            self.recount()
        while self._total + size > self.limit and self._removable:
            path = self._removable.pop()
            try:
                if path in self._used or path.stat().st_mtime >= self._start:
                    continue
                path.unlink()
            except FileNotFoundError:  # another process was first
                pass
            except OSError:
                continue
            self._total -= self._sizes.pop(path)
        return self._total + size <= self.limit
