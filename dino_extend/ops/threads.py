"""Runs a C function on several threads at once."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_FIRST_PROCESS = os.getpid()


def run_on_threads(function: Any, argument: Any, threads: int) -> None:
    """Call the ctypes `function(argument)` on up to `threads` threads, and wait for all of them."""
    if threads == 1:
        function(argument)
    # OpenMP's workers do not survive a fork, and a child that waits for them hangs.
    elif os.getpid() == _FIRST_PROCESS and (parallel := _openmp_parallel()):
        parallel(function, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            for _ in range(threads - 1):
                pool.submit(function, argument)
            function(argument)


@functools.cache
def _openmp_parallel() -> Any:
    """The entry to the OpenMP runtime that PyTorch has loaded, or None. GNU's, LLVM's and Intel's all have it.

    PyTorch's workers spin for a while after each op, so threads of our own would compete with them for the cores.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel
