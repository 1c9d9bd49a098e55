import pytest
import torch

from dino_extend.models import layers
from dino_extend.models.backbones.fan import ConvNeXtBlock
from dino_extend.models.dino.detector import Dino
from dino_extend.models.layers import FeedForward
from tests.tao_cases import tiny_architecture

WIDTH = 8


def output_and_gradients(block, x):
    output = block(x)
    return output, torch.autograd.grad(output.square().sum(), [x, *block.parameters()])


@pytest.mark.parametrize("make", [lambda: FeedForward(WIDTH, 4 * WIDTH), lambda: ConvNeXtBlock(WIDTH)])
def test_uneven_slices_give_the_outputs_and_gradients_of_the_whole(make, monkeypatch):
    torch.manual_seed(0)
    block, x = make().double(), torch.randn(2, 5, 7, WIDTH, dtype=torch.double, requires_grad=True)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter)
    rows = []
    block.reduce.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    whole = output_and_gradients(block, x)
    monkeypatch.setattr(layers, "SLICE_ELEMENTS", 20 * 4 * WIDTH)
    torch.testing.assert_close(output_and_gradients(block, x), whole)
    assert rows == [70, 18, 18, 18, 16]


def test_a_trace_is_not_tied_to_the_slices_of_its_example(monkeypatch):
    monkeypatch.setattr(layers, "SLICE_ELEMENTS", 20 * 4 * WIDTH)
    block, larger = FeedForward(WIDTH, 4 * WIDTH), torch.randn(3, 50, WIDTH)
    traced = torch.jit.trace(block, torch.randn(1, 50, WIDTH))
    assert "chunk" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(larger), block(larger))


def test_an_empty_batch():
    assert FeedForward(WIDTH, 4 * WIDTH)(torch.zeros(0, 5, WIDTH)).shape == (0, 5, WIDTH)


def gradients(detector, size):
    detector.zero_grad()
    output = detector(torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0)))
    (output.pred_logits.sum() + output.pred_boxes.sum()).backward()
    return [parameter.grad for parameter in detector.parameters()]


@pytest.mark.slow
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
