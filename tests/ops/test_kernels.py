"""Every back end passes the same tests."""

import pytest
import torch

from dino_extend.ops import TOLERANCES
from dino_extend.ops.reference import Problem, measure_errors, random_problem
from tests.ops.agreement import assert_agrees, kernel_results


def small_problem(dtype=torch.float32):
    return random_problem(dtype, [(4, 8), (2, 1)], queries=5, heads=2, channels=6, points=3)


def test_points_read_the_pixels_they_name(kernel):
    value = torch.tensor([1.0, 2, 3, 4, 5, 6, 10]).view(1, 7, 1, 1)  # levels of 2 x 3 and 1 x 1
    anchors = torch.tensor([[0.5, 0.25, 1 / 3, 0.5], [0.5, 0.5, 1, 1]]).expand(1, 3, 2, 4)  # on the 2 and the 10
    offsets = torch.zeros(1, 3, 1, 2, 1, 2)
    offsets[0, :, 0, 0, 0] = torch.tensor([[1, 0], [-0.5, 0.5], [1.5, 1]])  # on a pixel, between four, on the edge
    logits = torch.tensor([3.0, 1.0]).log().view(2, 1).expand(1, 3, 1, 2, 1)
    output = kernel.forward(value, [(2, 3), (1, 1)], offsets, logits, anchors)
    assert output.flatten().tolist() == pytest.approx([0.75 * seen + 2.5 for seen in (3, (1 + 2 + 4 + 5) / 4, 6 / 2)])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_type(kernel, dtype):
    problem = small_problem(dtype)
    assert_agrees(kernel_results(kernel, problem), problem)


def test_passes_the_check_of_first_use(kernel):
    assert max(measure_errors(kernel, torch.device("cpu"), torch.float16).values()) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_no_point_of_that_check_is_where_rounding_would_pick_the_gradient(dtype):
    _, level_shapes, offsets, _, anchors = random_problem(dtype)
    anchors = anchors[:, :, None, :, None].double()
    pixels = (anchors[..., :2] + offsets * anchors[..., 2:]) * torch.tensor(level_shapes).flip(1)[:, None] - 0.5
    assert (pixels - pixels.round()).abs().min() > 1e-5


@pytest.mark.parametrize(
    ("level_shapes", "batch", "queries", "heads", "channels", "points"),
    [
        ([(1, 1)], 1, 1, 1, 1, 1),
        ([(3, 5), (1, 4), (6, 1)], 3, 19, 3, 5, 3),
        ([(4, 3), (2, 2)], 1, 9, 2, 33, 2),
        ([(5, 6), (3, 3), (2, 2), (1, 2), (1, 1)], 1, 3, 2, 16, 4),
        ([(2, 3)], 1, 2, 1, 600, 2),
    ],
)
def test_odd_sizes(kernel, level_shapes, batch, queries, heads, channels, points):
    sizes = {"batch": batch, "queries": queries, "heads": heads, "channels": channels, "points": points}
    problem = random_problem(torch.float32, level_shapes, **sizes)
    assert_agrees(kernel_results(kernel, problem), problem)


def test_mixed_types(kernel):
    problem = small_problem()
    problem = problem._replace(offsets=problem.offsets.half(), logits=problem.logits.bfloat16())
    assert_agrees(kernel_results(kernel, problem), problem, TOLERANCES[torch.bfloat16])


def test_tensors_that_are_not_contiguous(kernel):
    value, level_shapes, *others = small_problem()
    problem = Problem(value.mT.contiguous().mT, level_shapes, *(tensor.mT.contiguous().mT for tensor in others))
    assert_agrees(kernel_results(kernel, problem), problem)


def test_points_exactly_on_pixels_and_edges(kernel):
    xs, ys = torch.tensor([-1.5, -1, -0.5, 0, 3, 3.5, 4]), torch.tensor([-1.5, -1, 0, 1, 2])  # in pixels
    problem = random_problem(torch.float32, [(2, 4)], batch=1, queries=35, heads=1, channels=3, points=1)
    problem.anchors[:] = torch.tensor([1 / 8, 1 / 4, 1 / 4, 1 / 2])
    problem.offsets.view(35, 2)[:] = torch.cartesian_prod(xs, ys)
    assert_agrees(kernel_results(kernel, problem), problem)


@pytest.mark.parametrize("far", [torch.nan, torch.inf, -torch.inf, 3e38, -1e10, 2.0**31])
def test_lost_points_add_nothing_and_get_no_gradient(kernel, far):
    problem = small_problem()
    problem.offsets[0, 0, ..., 0] = far
    problem.offsets[0, 1, ..., 1] = far
    problem.anchors[0, 2, :, 0] = far
    problem.anchors[0, 3, :, 3] = far
    problem.offsets[1, :, :, 0, 0] = far  # one point among sound ones
    output, _, grad_offsets, grad_logits = results = kernel_results(kernel, problem)
    assert_agrees(results, problem)
    assert not any(result[0, :4].any() for result in (output, grad_offsets, grad_logits))


def test_a_point_outside_reads_no_pixel(kernel):
    problem = small_problem()
    problem.value.fill_(torch.nan)
    problem.anchors[..., 0] = 9.0
    assert not kernel.forward(*problem).any()


def test_extreme_logits(kernel):
    problem = small_problem()
    problem.logits[0] *= 300
    problem.logits[1, 0] -= 1000
    problem.logits[1, 1, :, 0] = -torch.inf
    assert_agrees(kernel_results(kernel, problem), problem)


@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
def test_overflow_in_logits_stays_visible_to_the_loss_scaler(kernel, overflow):
    problem = small_problem()
    problem.offsets.zero_()
    problem.logits[0, 0, :, 1, 1] = overflow
    output, _, _, grad_logits = kernel_results(kernel, problem)
    assert output[0, 0].isnan().all() and grad_logits[0, 0].isnan().all()
    assert output[0, 1:].isfinite().all()
