"""Chooses the back end for a device and type, once."""

import functools
from importlib import import_module
from typing import NamedTuple

import torch

from dino_extend.messages import notice
from dino_extend.ops import cpu, reference
from dino_extend.ops.check import TOLERANCES, Kernel, measure_errors


class Backend(NamedTuple):
    name: str
    kernel: Kernel


REFERENCE = Backend("reference", reference)


def backend_name(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """What runs attention there: "triton", "cpu-avx512", "cpu-avx2", "cpu-baseline" or "reference"."""
    return choose_backend(_with_index(device), dtype).name


def check_kernel(device: torch.device | str, dtype: torch.dtype = torch.float32) -> dict[str, float]:
    """The largest errors of the device's own kernel, to hold against TOLERANCES. Raises if it cannot run."""
    device = _with_index(device)
    kernel = _load_triton() if device.type == "cuda" else cpu.load_kernels()[-1]
    return measure_errors(kernel, device, dtype)


def choose_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype in TOLERANCES and device.type == "cpu":
        return _cpu_backend()
    if dtype in TOLERANCES and device.type == "cuda":
        return _cuda_backend(device, dtype)
    return REFERENCE


@functools.cache
def _cpu_backend() -> Backend:
    try:
        kernel = cpu.load_kernels()[-1]
    except OSError as error:
        notice(
            f"Deformable attention is on the slow path, because its CPU kernel is not available: {error}. "
            "To fix this, install a C compiler (gcc or clang), then install dino-extend again with pip's "
            "--force-reinstall --no-deps --no-cache-dir."
        )
        return REFERENCE
    return Backend(f"cpu-{kernel.instruction_set}", kernel)


@functools.cache
def _cuda_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    try:
        kernel = _load_triton()
        errors = measure_errors(kernel, device, dtype)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, which are checked again at the next call
    except Exception as error:  # Triton, its compilers and the driver each raise their own kinds
        cause = (
            f"could not run ({type(error).__name__}: {error}). "
            "They need the triton package that goes with your PyTorch, a C compiler and Python's headers"
        )
    else:
        worst = max(errors, key=errors.__getitem__)
        if errors[worst] <= TOLERANCES[dtype]:
            return Backend("triton", kernel)
        cause = f"failed their check ({worst} is off by {errors[worst]:.1e}). Try another version of PyTorch"
    notice(f"Deformable attention is on the slow path for {dtype} on {device}, because the Triton kernels {cause}.")
    return REFERENCE


def _load_triton() -> Kernel:
    return import_module("dino_extend.ops.cuda")


def _with_index(device: torch.device | str) -> torch.device:
    """The device as a tensor would name it: "cuda" becomes "cuda:0"."""
    return torch.empty(0, device=device).device
