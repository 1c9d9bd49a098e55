"""The choice of back end. The CPU stands in for the GPU, and stand-ins for its kernels."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from dino_extend.ops import TOLERANCES, attention, backend_name, check_kernel, cpu, deformable_attention, reference
from dino_extend.ops.reference import random_problem
from tests.ops.agreement import assert_agrees, autograd_results

pytestmark = pytest.mark.usefixtures("first_use")


@pytest.fixture
def gpu_kernel(monkeypatch):
    """A sound kernel in Triton's place, which calls on the CPU then reach."""
    kernel = SimpleNamespace(forward=Mock(wraps=reference.forward), backward=Mock(wraps=reference.backward))
    monkeypatch.setitem(sys.modules, "dino_extend.ops.cuda", kernel)
    monkeypatch.setattr("dino_extend.ops.attention.choose_backend", attention._cuda_backend)
    return kernel


def chosen(dtype=torch.float32):
    return attention._cuda_backend(torch.device("cpu"), dtype).name


def assert_attention_works():
    for _ in range(2):
        problem = random_problem()
        assert_agrees(autograd_results(deformable_attention, problem), problem)


def test_the_cpu_uses_its_widest_kernel(cpu_kernels, capsys):
    assert backend_name("cpu") == f"cpu-{list(cpu_kernels)[-1]}"
    assert 0 < max(check_kernel("cpu").values()) < TOLERANCES[torch.float32]
    assert capsys.readouterr().err == ""


def test_other_devices_use_the_reference():
    assert backend_name("meta") == "reference"


@pytest.mark.parametrize("damaged", [False, True])
def test_without_the_library_one_notice_gives_the_fix(damaged, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cpu, "LIBRARY_FOLDER", tmp_path)
    if damaged:
        (tmp_path / "attention.abi3.so").write_text("cut short")
    assert_attention_works()
    message = capsys.readouterr().err
    assert message.count("slow path") == 1 and "C compiler" in message
    assert backend_name("cpu") == "reference"


def test_sound_kernels_are_checked_once_for_each_type(gpu_kernel, capsys):
    assert [chosen(dtype) for dtype in (*TOLERANCES, *TOLERANCES)] == ["triton"] * 6
    assert [call.args[0].dtype for call in gpu_kernel.forward.call_args_list] == list(TOLERANCES)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize(("index", "name"), list(enumerate(["grad_value", "grad_offsets", "grad_logits"])))
def test_a_wrong_gradient_falls_back(gpu_kernel, index, name, factor, capsys):
    def backward(*arguments):
        grads = reference.backward(*arguments)
        grads[index].mul_(factor)
        return grads

    gpu_kernel.backward = backward
    assert_attention_works()
    assert capsys.readouterr().err.count(f"{name} is off") == 1


def test_kernels_that_raise_fall_back(gpu_kernel, capsys):
    gpu_kernel.forward.side_effect = RuntimeError("PTX refused")
    assert_attention_works()
    assert capsys.readouterr().err.count("PTX refused") == 1


def test_missing_triton_falls_back(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "dino_extend.ops.cuda", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chosen() == "reference"
    assert "need the triton package" in capsys.readouterr().err


def test_running_out_of_memory_does_not_condemn_the_kernels(gpu_kernel):
    gpu_kernel.forward.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        chosen()
    gpu_kernel.forward.side_effect = None
    assert chosen() == "triton"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_check_passes_in_any_mode_and_leaves_the_seed_alone(gpu_kernel, mode):
    problem, state = random_problem(), torch.get_rng_state()
    with mode():
        deformable_attention(*problem)
    assert gpu_kernel.backward.call_count == 1 and chosen() == "triton"
    assert torch.equal(torch.get_rng_state(), state)
