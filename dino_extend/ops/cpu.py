"""Calls the C kernels in csrc/ through ctypes."""

import ctypes
import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dino_extend.ops.reference import Gradients, LevelShapes

_FIRST_PROCESS = os.getpid()

LIBRARY_FOLDER = Path(__file__).with_name("csrc")
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

_SIZES = ("batch", "pixels", "heads", "channels", "queries", "levels", "points")
_INPUTS = ("level_sizes", "value", "offsets", "logits", "anchors")
_RESULTS = ("output", "grad_output", "grad_value", "grad_offsets", "grad_logits")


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


class _Job(ctypes.Structure):
    """Mirrors `Job` in csrc/job.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _SIZES),
        *((name, ctypes.c_void_p) for name in _INPUTS + _RESULTS),
        ("parts", ctypes.c_int64),
        ("next_task", ctypes.c_int64),
    )


@dataclass(frozen=True)
class CpuKernel:
    """The kernels for one instruction set. They take any floating type, and return float32."""

    library: ctypes.CDLL
    instruction_set: str

    def forward(
        self, value: Tensor, level_shapes: LevelShapes, offsets: Tensor, logits: Tensor, anchors: Tensor
    ) -> Tensor:
        batch, _, heads, channels = value.shape
        output = value.new_empty(batch, logits.shape[1], heads * channels, dtype=torch.float32)
        parts = math.ceil(torch.get_num_threads() / (batch * heads))  # so that no thread is left without work
        self._run(level_shapes, parts, value=value, offsets=offsets, logits=logits, anchors=anchors, output=output)
        return output

    def backward(
        self,
        grad_output: Tensor,
        value: Tensor,
        level_shapes: LevelShapes,
        offsets: Tensor,
        logits: Tensor,
        anchors: Tensor,
    ) -> Gradients:
        inputs = {"value": value, "offsets": offsets, "logits": logits}
        grads = {f"grad_{name}": like.new_empty(like.shape, dtype=torch.float32) for name, like in inputs.items()}
        self._run(level_shapes, 1, anchors=anchors, grad_output=grad_output, **inputs, **grads)
        return grads["grad_value"], grads["grad_offsets"], grads["grad_logits"]

    def _run(self, level_shapes: LevelShapes, parts: int, **tensors: Tensor) -> None:
        tensors = {name: tensor.float().contiguous() for name, tensor in tensors.items()}
        tensors["level_sizes"] = torch.tensor(level_shapes, dtype=torch.int64, device="cpu")
        _, queries, _, levels, points = tensors["logits"].shape
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        job = _Job(*tensors["value"].shape, queries, levels, points, parts=parts, **addresses)
        run_job(getattr(self.library, f"attend_{self.instruction_set}"), job)


def run_job(entry: Any, job: ctypes.Structure) -> None:
    """A thread that gets no scratch memory takes no task."""
    run_on_threads(entry, ctypes.byref(job), torch.get_num_threads())
    if job.next_task == 0:
        raise MemoryError("Attention ran out of memory. Use smaller images or a smaller batch.")


@functools.cache
def fastest_entry(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """The C function for this processor and type, or None. A checkout's build may be too old to have it."""
    try:
        kernel = load_kernels()[-1]
    except OSError:  # deformable attention reports it
        return None
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
        return getattr(kernel.library, f"{name}_{kernel.instruction_set}_bf16", None)
    return getattr(kernel.library, f"{name}_{kernel.instruction_set}", None) if dtype == torch.float32 else None


def load_kernels() -> list[CpuKernel]:
    """The kernels that this processor can run, the fastest last. Raises OSError if the library cannot be loaded."""
    for suffix in EXTENSION_SUFFIXES:
        path = LIBRARY_FOLDER / f"attention{suffix}"
        if path.exists():
            library = ctypes.CDLL(str(path))
            return [CpuKernel(library, name) for name in INSTRUCTION_SETS[: library.widest_instruction_set() + 1]]
    raise FileNotFoundError("it was not compiled when the package was installed")
