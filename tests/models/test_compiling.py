import pytest
import torch

from dino_extend.models import layers
from dino_extend.models.dino.detector import Dino
from tests.tao_cases import tiny_architecture

pytestmark = pytest.mark.slow


def gradients(detector, size):
    detector.zero_grad()
    output = detector(torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0)))
    (output.pred_logits.sum() + output.pred_boxes.sum()).backward()
    return [parameter.grad for parameter in detector.parameters()]


def test_new_image_sizes_compile_nothing_more(monkeypatch):
    graphs, compile_ = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_(*args, backend=count, **kwargs))
    monkeypatch.setattr(layers, "_compile", layers._compile.__wrapped__)
    torch.compiler.reset()
    detector = Dino(tiny_architecture(), "abc")
    eager = gradients(detector, (144, 208))
    detector.configure_training(compiled=True, recompute=True)
    torch.testing.assert_close(gradients(detector, (144, 208)), eager)
    first = len(graphs)
    for size in [(160, 160), (200, 136), (176, 250)]:
        gradients(detector, size)
    assert 0 < first == len(graphs)
