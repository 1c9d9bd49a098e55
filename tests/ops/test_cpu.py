import ctypes
import multiprocessing
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dino_extend.ops import cpu
from dino_extend.ops.reference import Problem, random_problem
from tests.ops.agreement import assert_agrees, assert_identical, grad_output_for, kernel_results, thread_count


@given(
    level_shapes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=5),
    queries=st.integers(1, 40),
    heads=st.integers(1, 3),
    channels=st.integers(1, 70),
    points=st.integers(1, 5),
)
def test_any_sizes(cpu_kernels, level_shapes, queries, heads, channels, points):
    problem = random_problem(
        torch.float32, level_shapes, queries=queries, heads=heads, channels=channels, points=points
    )
    for kernel in cpu_kernels.values():
        assert_agrees(kernel_results(kernel, problem), problem)


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("count", [2, 7])
def test_the_thread_count_changes_no_bit(cpu_kernel, count, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(cpu, "_openmp_parallel", lambda: None)
    problem = random_problem(batch=1, queries=301, heads=3)
    with thread_count(1):
        alone = kernel_results(cpu_kernel, problem)
    with thread_count(count):
        assert_identical(kernel_results(cpu_kernel, problem), alone)


def test_the_batch_changes_no_bit(cpu_kernel):
    value, level_shapes, *others = problem = random_problem(batch=3, queries=21)
    last = Problem(value[2:], level_shapes, *(tensor[2:] for tensor in others))
    alone = cpu_kernel.forward(*last), *cpu_kernel.backward(grad_output_for(problem)[2:], *last)
    assert_identical(alone, [result[2:] for result in kernel_results(cpu_kernel, problem)])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_threads_after_its_parent_did(cpu_kernel):
    problem = random_problem()

    def attend_again():
        torch.set_num_threads(2)
        sys.exit(0 if cpu_kernel.forward(*problem).tolist() == expected else 1)

    with thread_count(2):
        expected = cpu_kernel.forward(*problem).tolist()
        child = multiprocessing.get_context("fork").Process(target=attend_again)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
def test_the_width_of_avx512_on_any_processor(compiler, tmp_path):
    """The compiler splits the 16 lanes into whatever vectors the processor has."""
    defines = ["-DLANES=16", "-DTARGET=", "-DNAMED(entry)=entry##_wide"]
    library, source = tmp_path / "wide.so", cpu.LIBRARY_FOLDER / "kernel.h"
    subprocess.run([compiler, "-O1", "-w", "-shared", "-fPIC", *defines, "-o", library, "-xc", source], check=True)
    kernel = cpu.CpuKernel(ctypes.CDLL(str(library)), "wide")
    for channels in (5, 32, 40):
        problem = random_problem(queries=37, channels=channels)
        assert_agrees(kernel_results(kernel, problem), problem)
