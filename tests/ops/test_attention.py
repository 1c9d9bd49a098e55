import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dino_extend.ops import backend_name, deformable_attention, reference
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
