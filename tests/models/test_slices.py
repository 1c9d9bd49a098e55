import pytest
import torch

from dino_extend.models import layers
from dino_extend.models.backbones.fan import ConvNeXtBlock
from dino_extend.models.layers import FeedForward

WIDTH = 8


def answers(block, x):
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
    whole = answers(block, x)
    monkeypatch.setattr(layers, "SLICE_ELEMENTS", 20 * 4 * WIDTH)
    torch.testing.assert_close(answers(block, x), whole)
    assert rows == [70, 18, 18, 18, 16]


def test_a_trace_is_not_tied_to_the_slices_of_its_example(monkeypatch):
    monkeypatch.setattr(layers, "SLICE_ELEMENTS", 20 * 4 * WIDTH)
    block, larger = FeedForward(WIDTH, 4 * WIDTH), torch.randn(3, 50, WIDTH)
    traced = torch.jit.trace(block, torch.randn(1, 50, WIDTH))
    assert "chunk" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(larger), block(larger))


def test_an_empty_batch():
    assert FeedForward(WIDTH, 4 * WIDTH)(torch.zeros(0, 5, WIDTH)).shape == (0, 5, WIDTH)
