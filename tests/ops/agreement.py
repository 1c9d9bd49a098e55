"""Holds a kernel against autograd through the reference."""

from contextlib import contextmanager

import torch

from dino_extend.ops import TOLERANCES, reference


def grad_output_for(problem):
    batch, _, heads, channels = problem.value.shape
    shape = (batch, problem.logits.shape[1], heads * channels)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(problem.value.dtype)


def kernel_results(kernel, problem):
    """The output and the gradients of value, offsets and logits."""
    return kernel.forward(*problem), *kernel.backward(grad_output_for(problem), *problem)


def autograd_results(attend, problem):
    leaves = {name: getattr(problem, name).detach().requires_grad_() for name in ("value", "offsets", "logits")}
    output = attend(*problem._replace(**leaves))
    return output.detach(), *torch.autograd.grad(output, list(leaves.values()), grad_output_for(problem))


def assert_agrees(results, problem, tolerance=None):
    tolerance = tolerance or TOLERANCES[problem.value.dtype]
    for found, expected in zip(results, autograd_results(reference.forward, problem), strict=True):
        scale = max(expected.abs().max().item(), 0.01)
        torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=tolerance * scale)


def assert_identical(results, others):
    for result, other in zip(results, others, strict=True):
        assert torch.equal(result, other)


def output_and_gradients(operation, parts):
    """The output, and the gradient of each input."""
    leaves = [part.detach().requires_grad_() for part in parts]
    output = operation(*leaves)
    return output, torch.autograd.grad(output.sin().sum(), leaves)


@contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
