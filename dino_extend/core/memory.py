"""Clear errors for running out of memory while reading. It does not import PyTorch, as the readers do not."""

import errno
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager

from dino_extend.core.errors import OutOfMemoryError

SHRINK_IMAGE = "Free some memory, lower dataset.workers, or shrink the image."
_NO_ROOM = re.compile(  # expat, libavif and PyTorch
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|could not allocate", re.IGNORECASE
)
# PyTorch's words for a worker that the system killed, and for one that found the shared memory full.
_LOST_WORKER = re.compile(r"DataLoader worker .*(signal: (Killed|Bus error)|exited unexpectedly$)|shared memory ?\(shm")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    is_reported = isinstance(error, RuntimeError | SyntaxError) and _NO_ROOM.search(str(error))
    return isinstance(error, MemoryError) or bool(is_reported)


@contextmanager
def reading(source: object, fix: str = "Free some memory, or split it into smaller files.") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"Ran out of memory while reading {source}. {fix}") from error


@contextmanager
def explained_worker_loss() -> Iterator[None]:
    """Linux seldom refuses an allocation. It kills the largest process instead, which cannot report that itself."""
    try:
        yield
    except OutOfMemoryError as error:
        _, _, message = str(error).rpartition("OutOfMemoryError: ")  # PyTorch puts a worker's traceback before it
        error.args = (message.strip(),)
        raise
    except RuntimeError as error:
        if not _LOST_WORKER.search(str(error)):
            raise
        raise OutOfMemoryError(
            "A process that loads images was killed, most likely for lack of memory. Lower dataset.workers, or set it "
            "to 0. In a container, also raise --shm-size."
        ) from error


def has_room(size: int) -> bool:
    """Whether so many more bytes could be allocated. None of them is touched."""
    try:
        mmap.mmap(-1, size).close()
    except (OSError, MemoryError):
        return False
    return True
