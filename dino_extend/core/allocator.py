"""Tunes memory allocation for PyTorch on a CPU, where touching a fresh page costs more than computing on it."""

import ctypes
import os
import platform
from pathlib import Path

HUGE_PAGES_SWITCH = "THP_MEM_ALLOC_ENABLE"  # PyTorch reads it once, when it makes its first tensor
HUGE_PAGES_SUPPORT = Path("/sys/kernel/mm/transparent_hugepage")
# Larger blocks go back to the system. They would fragment glibc's heap.
MAX_REUSED_BYTES = 32 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_allocator() -> None:
    """Reuse the memory of ordinary tensors, and put large ones on huge pages, which are far quicker to map."""
    if HUGE_PAGES_SUPPORT.exists():
        os.environ.setdefault(HUGE_PAGES_SWITCH, "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, MAX_REUSED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
