import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from dino_extend.models.backbones.fan import TokenAttention
from dino_extend.models.dino.detector import Dino
from dino_extend.ops import cpu_layers
from tests.tao_cases import tiny_architecture

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


def test_strided_inputs_and_second_derivatives(monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(600, 2, 9), (9, 5), (10,)]]

    def answers(linear):
        output = linear(leaves[0].transpose(0, 1), leaves[1].T, leaves[2][::2])
        (first,) = torch.autograd.grad(output.sin().sum(), leaves[0], create_graph=True)
        return output, torch.autograd.grad(first.square().mean(), leaves)

    torch.testing.assert_close(answers(cpu_layers.linear), answers(F.linear), atol=1e-4, rtol=1e-4)


def test_pytorch_s_transforms_see_ordinary_operators(monkeypatch):
    monkeypatch.setattr(cpu_layers, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    attention, (example, x) = TokenAttention(8, 2), torch.randn(2, 1, 32, 32, 8)
    torch.testing.assert_close(make_fx(attention)(example)(x), attention(x))
    torch.testing.assert_close(torch.vmap(attention)(x[None])[0], attention(x))


@pytest.mark.parametrize("recompute", [False, True])
def test_onednn_gives_the_same_features_and_gradients(monkeypatch, recompute):
    torch.manual_seed(0)
    detector, images, calls = Dino(tiny_architecture(), "abc"), torch.randn(2, 3, 64, 80), []
    detector.configure_training(recompute=recompute)
    product = cpu_layers.onednn_product
    monkeypatch.setattr(cpu_layers, "onednn_product", lambda *args: calls.append(1) or product(*args))
    monkeypatch.setattr(cpu_layers, "FEWEST_ROWS", 1)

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
def test_bf16_without_gradients_rounds_the_factors_and_the_result(biased):
    torch.manual_seed(0)
    parts = (torch.randn(600, 2, 9).transpose(0, 1), torch.randn(9, 5).T, torch.randn(10)[::2] if biased else None)
    expected = F.linear(*(part.bfloat16().float() for part in parts if part is not None)).bfloat16()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        torch.testing.assert_close(cpu_layers.linear(*parts), expected)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
