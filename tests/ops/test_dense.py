import pytest
import torch
import torch.nn.functional as F

from dino_extend.ops import cpu, dense, products, self_attention

try:
    KERNELS = cpu.load_kernels()
except OSError:
    KERNELS = []


@pytest.fixture(params=KERNELS, ids=lambda kernel: kernel.instruction_set)
def own_kernel(request, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(dense, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(dense, "_kernel", lambda: request.param)


def inputs(tokens, channels=12):
    """Strided, as the parts of one projection are."""
    return torch.randn(2, tokens, 3, 2, channels, generator=torch.Generator().manual_seed(tokens)).unbind(2)


def in_double(*parts):
    return F.scaled_dot_product_attention(*(part.double().transpose(1, 2) for part in parts)).transpose(1, 2).float()


def answers(attend, parts):
    leaves = [part.detach().requires_grad_() for part in parts]
    output = attend(*leaves)
    return output, torch.autograd.grad(output.sin().sum(), leaves)


@pytest.mark.parametrize("tokens", [1, 5, 48, 128, 131, 385])
def test_outputs_and_gradients_are_pytorch_s(own_kernel, tokens):
    output, gradients = answers(self_attention, inputs(tokens))
    assert output.grad_fn.name() == "_AttentionBackward"
    torch.testing.assert_close((output, gradients), answers(in_double, inputs(tokens)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero_neither_overflow_nor_vanish(own_kernel, sign):
    query, key, value = inputs(301)
    parts = (query + 10 * sign, key + 10, value)
    torch.testing.assert_close(self_attention(*parts), in_double(*parts), atol=1e-3, rtol=1e-3)


def test_a_nan_reaches_the_queries_that_see_it(own_kernel):
    query, key, value = inputs(140)
    key[1, 7, 0, 0] = torch.nan
    spoilt = self_attention(query, key, value).isnan()
    assert spoilt[1, :, 0].all() and spoilt.sum() == spoilt[1, :, 0].numel()


def test_an_odd_width_goes_to_pytorch(own_kernel):
    torch.testing.assert_close(self_attention(*inputs(9, channels=7)), in_double(*inputs(9, channels=7)))


def test_without_a_compiled_kernel_it_goes_to_pytorch(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(dense, "_kernel", lambda: None)
    torch.testing.assert_close(self_attention(*inputs(600)), in_double(*inputs(600)))
