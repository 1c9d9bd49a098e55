import pytest
import torch
import torch.nn.functional as F

from dino_extend.ops import cpu, cpu_layers, self_attention
from tests.ops.agreement import answers, thread_count


@pytest.fixture(params=[*((name, torch.float32) for name in cpu.INSTRUCTION_SETS), ("avx512", torch.bfloat16)], ids=str)
def dtype(request, use_instruction_set, monkeypatch):
    """Each of our kernels, for any number of tokens."""
    name, dtype = request.param
    use_instruction_set(name)
    if dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this processor lacks bf16")
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_layers, "FEWEST_TOKENS", 1)
    return dtype


def inputs(tokens, dtype, channels=24):
    """Strided, as the parts of one projection are."""
    generator = torch.Generator().manual_seed(tokens)
    return torch.randn(2, tokens, 3, 2, channels, generator=generator).to(dtype).unbind(2)


def in_double(*parts):
    attended = F.scaled_dot_product_attention(*(part.double().transpose(1, 2) for part in parts))
    return attended.transpose(1, 2).to(parts[0].dtype)


def assert_close(found, expected, dtype, slack=1):
    atol, rtol = (1e-5, 1e-4) if dtype == torch.float32 else (2**-6, 2**-7)
    torch.testing.assert_close(found, expected, atol=slack * atol, rtol=slack * rtol)


@pytest.mark.parametrize(("tokens", "channels"), [(1, 8), (5, 24), (48, 48), (128, 24), (131, 56), (385, 24)])
def test_outputs_and_gradients_are_pytorch_s(dtype, tokens, channels):
    parts = inputs(tokens, dtype, channels)
    output, gradients = answers(self_attention, parts)
    assert output.grad_fn.name() == "_AttentionBackward"
    assert_close((output, gradients), answers(in_double, parts), dtype)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero_neither_overflow_nor_vanish(dtype, sign):
    query, key, value = inputs(301, dtype)
    parts = (query + 10 * sign, key + 10, value)
    (output, gradients), (expected, expected_gradients) = (answers(way, parts) for way in (self_attention, in_double))
    assert_close(output, expected, dtype, slack=50 if dtype == torch.float32 else 1)
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        assert (found - wanted).norm() < (1e-3 if dtype == torch.float32 else 0.1) * wanted.norm()


def test_the_thread_count_changes_no_bit(dtype):
    results = []
    for count in (1, 3):
        with thread_count(count):
            results.append(answers(self_attention, inputs(140, dtype)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_nan_reaches_the_queries_that_see_it(dtype):
    query, key, value = inputs(140, dtype)
    key[1, 7, 0, 0] = torch.nan
    output, gradients = answers(self_attention, (query, key, value))
    for spoilt in (part.isnan() for part in (output, *gradients)):
        assert spoilt[1, :, 0].all() and spoilt.sum() == spoilt[1, :, 0].numel()


def test_an_odd_width_goes_to_pytorch(dtype):
    parts = inputs(9, dtype, channels=7)
    assert_close(self_attention(*parts), in_double(*parts), dtype)


def test_without_a_compiled_kernel_it_goes_to_pytorch(use_instruction_set, monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    use_instruction_set(None)
    parts = inputs(600, torch.float32)
    torch.testing.assert_close(self_attention(*parts), in_double(*parts))
