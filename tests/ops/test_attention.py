"""The registered op and its choice of back end. The CPU stands in for the GPU, and mocks for its kernels."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dino_extend.ops import TOLERANCES, attention, backend_name, check_kernel, cpu, deformable_attention, reference
from dino_extend.ops.reference import random_problem
from tests.ops.agreement import assert_agrees, assert_identical, autograd_results, grad_output_for

LEVELS = [(3, 4), (2, 2)]


def small_problem(dtype=torch.float32, level_shapes=LEVELS, **sizes):
    return random_problem(dtype, level_shapes, **{"queries": 3, "heads": 2, "channels": 3, "points": 2, **sizes})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_results_have_the_type_of_the_inputs_with_or_without_autocast(dtype):
    problem = small_problem(dtype)
    results = autograd_results(deformable_attention, problem)
    assert {result.dtype for result in results} == {dtype}
    assert_agrees(results, problem)
    with torch.autocast("cpu", torch.float16 if dtype == torch.float16 else torch.bfloat16):
        assert_identical(autograd_results(deformable_attention, problem), results)


def test_float64_uses_the_reference_and_matches_finite_differences():
    value, _, offsets, logits, anchors = small_problem(torch.float64, batch=1)
    inputs = (value.requires_grad_(), offsets.requires_grad_(), logits.requires_grad_(), anchors)
    assert backend_name("cpu", torch.float64) == "reference"
    assert torch.autograd.gradcheck(lambda *tensors: deformable_attention(tensors[0], LEVELS, *tensors[1:]), inputs)


def test_anchors_get_no_gradient():
    problem = small_problem()
    problem.anchors.requires_grad_()
    problem.value.requires_grad_()
    deformable_attention(*problem).sum().backward()
    assert problem.anchors.grad is None and problem.value.grad.any()


@pytest.mark.parametrize("size", ["batch", "queries", "heads", "channels", "points"])
def test_empty_inputs(size):
    problem = small_problem(**{size: 0})
    output, *grads = autograd_results(deformable_attention, problem)
    assert output.shape == grad_output_for(problem).shape
    assert [grad.shape for grad in grads] == [problem.value.shape, problem.offsets.shape, problem.logits.shape]
    assert not any(result.any() for result in (output, *grads))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level_shapes": [(3, 4), (2, 3)]}, r"value must be .* \(2, 18, 2, 3\)"),
        ({"level_shapes": [(3, 4), (-2, -2)]}, "must be positive"),
        ({"level_shapes": [(4, 4)]}, "logits must be"),
        ({"value": torch.zeros(2, 16, 6)}, "4 dimensions"),
        ({"value": torch.zeros(2, 16, 2, 3, dtype=torch.int64)}, "torch.int64"),
        ({"offsets": torch.zeros(2, 2, 2, 2, 2, 2)}, "offsets must be"),
        ({"anchors": torch.zeros(2, 3, 2, 2)}, "anchors must be"),
    ],
)
def test_inputs_that_disagree_never_reach_a_kernel(change, message):
    with pytest.raises(ValueError, match=message):
        deformable_attention(*small_problem()._replace(**change))


def test_activation_checkpointing():
    def recomputed(*arguments):
        return checkpoint(deformable_attention, *arguments, use_reentrant=False)

    problem = small_problem()
    assert_identical(autograd_results(recomputed, problem), autograd_results(deformable_attention, problem))


def test_the_reference_backward_works_in_inference_mode():
    problem = small_problem()
    with torch.inference_mode():
        grads = reference.backward(grad_output_for(problem), *problem)
    assert_agrees((reference.forward(*problem), *grads), problem)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_opcheck(dtype):
    value, _, offsets, logits, anchors = problem = small_problem(dtype)
    arguments = (value, [3, 4, 2, 2], offsets, logits, anchors)
    ops = torch.ops.dino_extend
    backward = torch.library.opcheck(ops.deformable_attention_backward, (grad_output_for(problem), *arguments))
    for tensor in (value, offsets, logits):
        tensor.requires_grad_()
    forward = torch.library.opcheck(ops.deformable_attention, arguments)
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


@pytest.mark.slow
def test_compiles_once_for_all_image_sizes():
    compiled = torch.compile(deformable_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    first = small_problem(level_shapes=[(9, 11), (5, 6)], queries=7)
    second = small_problem(level_shapes=[(12, 8), (6, 4)], queries=10)
    assert_agrees(autograd_results(compiled, first), first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agrees(autograd_results(compiled, second), second)


fresh_backends = pytest.mark.usefixtures("first_use")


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


@fresh_backends
def test_the_cpu_uses_its_widest_kernel(cpu_kernels, capsys):
    assert backend_name("cpu") == f"cpu-{list(cpu_kernels)[-1]}"
    assert 0 < max(check_kernel("cpu").values()) < TOLERANCES[torch.float32]
    assert capsys.readouterr().err == ""


@fresh_backends
def test_other_devices_use_the_reference():
    assert backend_name("meta") == "reference"


@pytest.mark.parametrize("damaged", [False, True])
@fresh_backends
def test_without_the_library_one_notice_gives_the_fix(damaged, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cpu, "LIBRARY_FOLDER", tmp_path)
    if damaged:
        (tmp_path / "attention.abi3.so").write_text("cut short")
    assert_attention_works()
    message = capsys.readouterr().err
    assert message.count("slow path") == 1 and "C compiler" in message
    assert backend_name("cpu") == "reference"


@fresh_backends
def test_sound_kernels_are_checked_once_for_each_type(gpu_kernel, capsys):
    assert [chosen(dtype) for dtype in (*TOLERANCES, *TOLERANCES)] == ["triton"] * 6
    assert [call.args[0].dtype for call in gpu_kernel.forward.call_args_list] == list(TOLERANCES)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize(("index", "name"), list(enumerate(["grad_value", "grad_offsets", "grad_logits"])))
@fresh_backends
def test_a_wrong_gradient_falls_back(gpu_kernel, index, name, factor, capsys):
    def backward(*arguments):
        grads = reference.backward(*arguments)
        grads[index].mul_(factor)
        return grads

    gpu_kernel.backward = backward
    assert_attention_works()
    assert capsys.readouterr().err.count(f"{name} is off") == 1


@fresh_backends
def test_kernels_that_raise_fall_back(gpu_kernel, capsys):
    gpu_kernel.forward.side_effect = RuntimeError("PTX refused")
    assert_attention_works()
    assert capsys.readouterr().err.count("PTX refused") == 1


@fresh_backends
def test_missing_triton_falls_back(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "dino_extend.ops.cuda", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert chosen() == "reference"
    assert "need the triton package" in capsys.readouterr().err


@fresh_backends
def test_running_out_of_memory_does_not_condemn_the_kernels(gpu_kernel):
    gpu_kernel.forward.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        chosen()
    gpu_kernel.forward.side_effect = None
    assert chosen() == "triton"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@fresh_backends
def test_the_check_passes_in_any_mode_and_leaves_the_seed_alone(gpu_kernel, mode):
    problem, state = random_problem(), torch.get_rng_state()
    with mode():
        deformable_attention(*problem)
    assert gpu_kernel.backward.call_count == 1 and chosen() == "triton"
    assert torch.equal(torch.get_rng_state(), state)
