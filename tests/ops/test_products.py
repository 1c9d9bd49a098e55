import pytest
import torch

from dino_extend.model import Detector
from dino_extend.ops import products
from tests.tao_cases import tiny_architecture


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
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
