import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch

from dino_extend.ops import attention, cpu, reference


class Interpreted:
    """The Triton kernels, interpreted in a process of their own: Triton picks its mode when it is imported."""

    def __init__(self, pool):
        self.pool, self.cuda = pool, import_module("dino_extend.ops.cuda")

    def forward(self, *arguments):
        return self.pool.submit(self.cuda.forward, *arguments).result()

    def backward(self, *arguments):
        return self.pool.submit(self.cuda.backward, *arguments).result()


class OnGpu:
    """The Triton kernels on a real GPU, for tensors on the CPU."""

    def __init__(self):
        self.cuda = import_module("dino_extend.ops.cuda")

    def forward(self, *arguments):
        return self.cuda.forward(*self.moved(arguments)).cpu()

    def backward(self, *arguments):
        return tuple(grad.cpu() for grad in self.cuda.backward(*self.moved(arguments)))

    @staticmethod
    def moved(arguments):
        return [argument.cuda() if torch.is_tensor(argument) else argument for argument in arguments]


@pytest.fixture(scope="session")
def interpreted():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(int).result()  # starts the process
        yield Interpreted(pool)


@pytest.fixture(scope="session")
def compiler():
    return shutil.which("cc") or pytest.skip("there is no C compiler")


@pytest.fixture(scope="session")
def cpu_kernels(compiler):
    """With a compiler at hand, a missing library is a failure: build it with `pip install -e .`"""
    return {kernel.instruction_set: kernel for kernel in cpu.load_kernels()}


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def cpu_kernel(request, cpu_kernels):
    return cpu_kernels.get(request.param) or pytest.skip(f"this processor lacks {request.param}")


@pytest.fixture(params=["reference", *cpu.INSTRUCTION_SETS, pytest.param("interpreted", marks=pytest.mark.slow), "gpu"])
def kernel(request):
    if request.param == "reference":
        return reference
    if request.param == "interpreted":
        return request.getfixturevalue("interpreted")
    if request.param == "gpu":
        return OnGpu() if torch.cuda.is_available() else pytest.skip("there is no GPU")
    kernels = request.getfixturevalue("cpu_kernels")
    return kernels.get(request.param) or pytest.skip(f"this processor lacks {request.param}")


@pytest.fixture
def first_use():
    """Forget which back ends were chosen, before and after the test."""

    def forget():
        attention._cpu_backend.cache_clear()
        attention._cuda_backend.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def use_instruction_set(request, monkeypatch):
    """Makes the kernels of this name the fastest. With None, there is no library."""

    def use(name):
        kernel = name and (request.getfixturevalue("cpu_kernels").get(name) or pytest.skip(f"there is no {name}"))
        monkeypatch.setattr(cpu, "load_kernels", Mock(return_value=[kernel], side_effect=None if name else OSError))
        cpu.fastest_entry.cache_clear()

    yield use
    cpu.fastest_entry.cache_clear()
