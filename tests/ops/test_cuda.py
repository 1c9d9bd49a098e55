"""Compiles the Triton kernels as a launch would, with no GPU. test_kernels.py checks their numbers."""

from unittest.mock import MagicMock

import pytest
import torch

from dino_extend.ops.reference import random_problem
from tests.ops.agreement import kernel_results

triton = pytest.importorskip("triton")
cuda = pytest.importorskip("dino_extend.ops.cuda")


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Gives Triton a driver that names a GPU, and turns each launch into its compilation alone."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    driver, compiled = MagicMock(), []
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    class CompileOnly:
        def __init__(self, kernel):
            self.kernel = triton.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize)  # with an empty cache

        def __getitem__(self, grid):
            return lambda *values, **constants: compiled.append(self.kernel.warmup(*values, grid=grid, **constants))

    for name in ("forward_kernel", "backward_kernel"):
        monkeypatch.setattr(cuda, name, CompileOnly(getattr(cuda, name)))

    def compile_for(capability, problem):
        driver.get_current_target.return_value = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        monkeypatch.setattr(cuda, "_has_bfloat16", lambda device: capability >= 80)
        kernel_results(cuda, problem)
        return compiled[-2:]

    return compile_for


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_compiles(compile_for, capability, dtype):
    # Levels are unrolled, so two show all that four would, in half the time.
    for kernel in compile_for(capability, random_problem(dtype, [(5, 7), (3, 4)])):
        ptx = kernel.asm["ptx"]
        assert kernel.asm["cubin"] and f".target sm_{capability}" in ptx
        assert ("bf16" in kernel.asm["ttir"]) == (dtype == torch.bfloat16 and capability >= 80)
        assert "tt.dot" not in kernel.asm["ttir"]


@pytest.mark.slow
def test_image_and_batch_sizes_share_one_compilation(compile_for):
    sizes = {"heads": 1, "channels": 5, "points": 3}
    first = compile_for(75, random_problem(torch.float32, [(7, 9), (3, 5)], **sizes))
    # Triton treats 1 and multiples of 16 apart, unless told otherwise.
    second = compile_for(75, random_problem(torch.float32, [(16, 32), (1, 16)], batch=16, queries=1, **sizes))
    assert first[0] is second[0] and first[1] is second[1]
