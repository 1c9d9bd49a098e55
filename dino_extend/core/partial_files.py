"""The hidden names that files have while they are written, and the removal of those that killed processes left.

A writer holds a lock on its partial file, which the system frees however the process ends. A process id would not tell
whether the writer lives: containers and machines that share a folder reuse them.
"""

import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

_PARTIAL = re.compile(r"\.(.+)\.[0-9]+\.partial", re.DOTALL)
_NAMES_PER_WRITE = 100  # the mean number listed, so that filling a large folder does not take quadratic time
_writes_to_skip: Counter[Path] = Counter()


@contextmanager
def partial_path(path: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """A new, empty file or folder beside `path`. It is removed when the block ends, unless it has been renamed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _writes_to_skip[path.parent] -= 1
    if _writes_to_skip[path.parent] < 0:
        _writes_to_skip[path.parent] = remove_abandoned(path.parent) // _NAMES_PER_WRITE
    for number in count(os.getpid()):
        partial = path.with_name(f".{path.name}.{number}.partial")
        with ExitStack() as held:
            try:
                partial.mkdir() if is_folder else partial.touch(exist_ok=False)
            except FileExistsError:
                continue
            held.callback(_remove, partial)
            try:
                held.enter_context(_locked(partial, is_writer=True))
            except (BlockingIOError, FileNotFoundError):  # another process has just taken it for abandoned
                continue
            except OSError:  # the file system has no locks, so no other process will remove it
                pass
            yield partial
            return


def target_name(name: str) -> str | None:
    """The name that a partial file is to get, or None if `name` is not a partial file's."""
    return match[1] if (match := _PARTIAL.fullmatch(name)) else None


def remove_abandoned(folder: Path) -> int:
    """Remove the folder's partial files that no process is writing. Returns the number of names that it held."""
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(folder)  # noqa: PTH208 (several times as fast)
    for name in filter(target_name, names):
        with suppress(OSError), _locked(folder / name, is_writer=False):
            _remove(folder / name)
    return len(names)


@contextmanager
def _locked(path: Path, *, is_writer: bool) -> Iterator[None]:
    """Raises OSError rather than wait."""
    if sys.platform == "win32":  # which itself refuses to remove an open file
        yield
        return
    import fcntl

    mode = os.O_WRONLY if is_writer and path.is_file() else os.O_RDONLY  # NFS ties the kind of lock to the mode
    descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if is_writer else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            raise FileNotFoundError(path)
        yield
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
