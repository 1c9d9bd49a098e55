import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from dino_extend.models.backbones.fan import TokenAttention
from dino_extend.models.dino.detector import Dino
from dino_extend.ops import cpu, cpu_layers, depthwise_convolution, self_attention
from tests.ops.agreement import output_and_gradients, thread_count
from tests.tao_cases import tiny_architecture

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@needs_onednn
def test_strided_inputs_and_second_derivatives(monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(600, 2, 9), (9, 5), (10,)]]

    def derivatives(linear):
        output = linear(leaves[0].transpose(0, 1), leaves[1].T, leaves[2][::2])
        (first,) = torch.autograd.grad(output.sin().sum(), leaves[0], create_graph=True)
        return output, torch.autograd.grad(first.square().mean(), leaves)

    torch.testing.assert_close(derivatives(cpu_layers.linear), derivatives(F.linear), atol=1e-4, rtol=1e-4)


@needs_onednn
def test_pytorch_s_transforms_see_ordinary_operators(monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    attention, (example, x) = TokenAttention(8, 2), torch.randn(2, 1, 32, 32, 8)
    torch.testing.assert_close(make_fx(attention)(example)(x), attention(x))
    torch.testing.assert_close(torch.vmap(attention)(x[None])[0], attention(x))


@pytest.mark.parametrize("recompute", [False, True])
@needs_onednn
def test_onednn_gives_the_same_features_and_gradients(monkeypatch, recompute):
    torch.manual_seed(0)
    detector, images, calls = Dino(tiny_architecture(), "abc"), torch.randn(2, 3, 64, 80), []
    detector.configure_training(recompute=recompute)
    product = cpu_layers.onednn_product
    monkeypatch.setattr(cpu_layers, "onednn_product", lambda *args: calls.append(1) or product(*args))
    monkeypatch.setattr(cpu_layers, "MIN_ROWS", 1)

    def run(onednn):
        monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", onednn)
        detector.zero_grad()
        tokens = detector.encode(images).tokens
        tokens.sin().mean().backward()
        return [tokens, *(parameter.grad for parameter in detector.parameters() if parameter.grad is not None)]

    plain = run(False)
    assert not calls
    torch.testing.assert_close(run(True), plain, atol=1e-4, rtol=1e-3)
    assert calls


@pytest.mark.skipif(not cpu_layers.HAS_BF16, reason="this processor has no bf16 instructions")
@pytest.mark.parametrize("biased", [False, True])
@needs_onednn
def test_bf16_without_gradients_rounds_the_factors_and_the_result(biased):
    torch.manual_seed(0)
    parts = (torch.randn(600, 2, 9).transpose(0, 1), torch.randn(9, 5).T, torch.randn(10)[::2] if biased else None)
    expected = F.linear(*(part.bfloat16().float() for part in parts if part is not None)).bfloat16()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        torch.testing.assert_close(cpu_layers.linear(*parts), expected)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


@pytest.fixture(params=[*((name, torch.float32) for name in cpu.INSTRUCTION_SETS), ("avx512", torch.bfloat16)], ids=str)
def dtype(request, use_instruction_set, monkeypatch):
    """Each of our kernels, for any number of tokens."""
    name, dtype = request.param
    use_instruction_set(name)
    if dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("avx512_bf16"):
        pytest.skip("this processor lacks bf16")
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_layers, "MIN_TOKENS", 1)
    return dtype


def attention_inputs(tokens, dtype, channels=24):
    """Strided, as the parts of one projection are."""
    generator = torch.Generator().manual_seed(tokens)
    return torch.randn(2, tokens, 3, 2, channels, generator=generator).to(dtype).unbind(2)


def attention_fp64(*parts):
    attended = F.scaled_dot_product_attention(*(part.double().transpose(1, 2) for part in parts))
    return attended.transpose(1, 2).to(parts[0].dtype)


def assert_close(found, expected, dtype, slack=1):
    atol, rtol = (1e-5, 1e-4) if dtype == torch.float32 else (2**-6, 2**-7)
    torch.testing.assert_close(found, expected, atol=slack * atol, rtol=slack * rtol)


@pytest.mark.parametrize(("tokens", "channels"), [(1, 8), (5, 24), (48, 48), (128, 24), (131, 56), (385, 24)])
def test_attention_outputs_and_gradients_are_pytorch_s(dtype, tokens, channels):
    parts = attention_inputs(tokens, dtype, channels)
    output, gradients = output_and_gradients(self_attention, parts)
    assert output.grad_fn.name() == "_AttentionBackward"
    assert_close((output, gradients), output_and_gradients(attention_fp64, parts), dtype)


@pytest.mark.parametrize("sign", [1, -1])
def test_attention_scores_far_from_zero_neither_overflow_nor_vanish(dtype, sign):
    query, key, value = attention_inputs(301, dtype)
    parts = (query + 10 * sign, key + 10, value)
    (output, gradients), (expected, expected_gradients) = (
        output_and_gradients(way, parts) for way in (self_attention, attention_fp64)
    )
    assert_close(output, expected, dtype, slack=50 if dtype == torch.float32 else 1)
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        assert (found - wanted).norm() < (1e-3 if dtype == torch.float32 else 0.1) * wanted.norm()


def test_attention_thread_count_changes_no_bit(dtype):
    results = []
    for count in (1, 3):
        with thread_count(count):
            results.append(output_and_gradients(self_attention, attention_inputs(140, dtype)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_nan_in_attention_reaches_the_queries_that_see_it(dtype):
    query, key, value = attention_inputs(140, dtype)
    key[1, 7, 0, 0] = torch.nan
    output, gradients = output_and_gradients(self_attention, (query, key, value))
    for spoilt in (part.isnan() for part in (output, *gradients)):
        assert spoilt[1, :, 0].all() and spoilt.sum() == spoilt[1, :, 0].numel()


def test_attention_of_an_odd_width_goes_to_pytorch(dtype):
    parts = attention_inputs(9, dtype, channels=7)
    assert_close(self_attention(*parts), attention_fp64(*parts), dtype)


def test_attention_without_a_compiled_kernel_goes_to_pytorch(use_instruction_set, monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    use_instruction_set(None)
    parts = attention_inputs(600, torch.float32)
    torch.testing.assert_close(self_attention(*parts), attention_fp64(*parts))


def depthwise_inputs(height, width, channels=32):
    generator = torch.Generator().manual_seed(height)
    shapes = (2, height, width, channels), (channels, 1, 7, 7), (channels,)
    return [torch.randn(shape, generator=generator) / 3 for shape in shapes]


def depthwise_fp64(x, weight, bias):
    maps = F.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), bias.double(), padding=3, groups=len(bias))
    return maps.permute(0, 2, 3, 1).float()


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("size", [(1, 1), (3, 9), (37, 22)], ids=str)
def test_depthwise_outputs_and_gradients_are_pytorch_s(use_instruction_set, instruction_set, size):
    use_instruction_set(instruction_set)
    output, gradients = output_and_gradients(depthwise_convolution, depthwise_inputs(*size))
    assert output.grad_fn.name() == "_ParameterGradientsBackward"
    torch.testing.assert_close(
        (output, gradients), output_and_gradients(depthwise_fp64, depthwise_inputs(*size)), atol=1e-4, rtol=1e-4
    )


def test_under_autocast_depthwise_gradients_are_close_and_in_fp32():
    with torch.autocast("cpu"):
        output, gradients = output_and_gradients(depthwise_convolution, depthwise_inputs(37, 22))
    assert output.dtype == torch.bfloat16
    for found, wanted in zip(gradients, output_and_gradients(depthwise_fp64, depthwise_inputs(37, 22))[1], strict=True):
        assert found.dtype == torch.float32 and (found - wanted).norm() < 0.02 * wanted.norm()


def test_the_thread_count_changes_no_bit_of_the_depthwise_weight_s_gradient(cpu_kernels):
    results = []
    for count in (1, 3):
        with thread_count(count):
            parts = [part.requires_grad_() for part in depthwise_inputs(37, 22)]
            results.append(torch.autograd.grad(depthwise_convolution(*parts).sum(), parts[1])[0])
    assert torch.equal(*results)


@pytest.mark.parametrize(("instruction_set", "channels"), [("baseline", 10), (None, 32)])
def test_depthwise_with_an_odd_width_or_a_missing_kernel_goes_to_pytorch(
    use_instruction_set, instruction_set, channels
):
    use_instruction_set(instruction_set)
    parts = depthwise_inputs(5, 6, channels)
    torch.testing.assert_close(
        output_and_gradients(depthwise_convolution, parts),
        output_and_gradients(depthwise_fp64, parts),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_hook_can_change_the_depthwise_result_in_place():
    found, wanted = (
        output_and_gradients(lambda *x, f=f: f(*x).mul_(2), depthwise_inputs(5, 6))
        for f in (depthwise_convolution, depthwise_fp64)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
