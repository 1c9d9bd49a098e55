import pytest
import torch
import torch.nn.functional as F

from dino_extend.model import Detector
from dino_extend.ops import products
from tests.tao_cases import tiny_architecture

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.mark.parametrize(("name", "activation"), [("none", torch.clone), ("relu", F.relu), ("gelu", F.gelu)])
@pytest.mark.parametrize("learning", [False, True])
def test_onednn_applies_the_activation(monkeypatch, name, activation, learning):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(600, 2, 9).transpose(0, 1), torch.randn(5, 9, requires_grad=learning), torch.randn(5)
    output = products.linear(x, weight, bias, name)
    torch.testing.assert_close(output, activation(F.linear(x, weight, bias)))
    assert output.requires_grad == learning


@pytest.mark.parametrize("recompute", [False, True])
def test_onednn_gives_the_same_features_and_gradients(monkeypatch, recompute):
    torch.manual_seed(0)
    detector, images, calls = Detector(tiny_architecture(), "abc"), torch.randn(2, 3, 64, 80), []
    detector.configure_training(recompute=recompute)
    product = products.onednn_product
    monkeypatch.setattr(products, "onednn_product", lambda *args: calls.append(1) or product(*args))
    monkeypatch.setattr(products, "FEWEST_ROWS", 1)

    def run(onednn):
        monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
        detector.zero_grad()
        tokens = detector.encode(images).tokens
        tokens.sin().mean().backward()
        return [tokens, *(parameter.grad for parameter in detector.parameters() if parameter.grad is not None)]

    plain = run(False)
    assert not calls
    torch.testing.assert_close(run(True), plain, atol=1e-4, rtol=1e-3)
    assert calls
