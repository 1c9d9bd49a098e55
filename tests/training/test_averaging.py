import copy

import pytest
import torch

from dino_extend.training.averaging import RECENCY, WeightAverage


def step(layer, average, value):
    average.swap_out()
    with torch.no_grad():
        layer.weight.fill_(value)
    average.update()


def test_recent_steps_count_most_and_the_optimisers_weights_come_back():
    layer = torch.nn.Linear(1, 1)
    frozen = layer.bias.requires_grad_(False).clone()
    average = WeightAverage(layer)
    step(layer, average, 1)
    step(layer, average, 3)
    average.swap_in()
    average.swap_in()
    assert layer.weight.item() == pytest.approx(1 + 2 * (RECENCY + 1) / (RECENCY + 2))
    average.swap_out()
    assert layer.weight.item() == 3
    assert torch.equal(layer.bias, frozen)


def test_a_resumed_average_equals_an_unbroken_one():
    layer = torch.nn.Linear(1, 1)
    twin = copy.deepcopy(layer)
    average, resumed = WeightAverage(layer, 0.25), WeightAverage(twin, 0.25)
    for value in (1, 5, 2):
        step(layer, average, value)
    resumed.load_state_dict(copy.deepcopy(average.state_dict()))
    twin.load_state_dict(layer.state_dict())
    for module, running in ((layer, average), (twin, resumed)):
        running.swap_out()
        assert module.weight.item() == 2
        step(module, running, 7)
        running.swap_in()
    assert torch.equal(layer.weight, twin.weight)


def test_all_but_the_class_heads_keep_a_share_of_their_start():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1, bias=False) for name in ("body", "class_head")})
    torch.nn.utils.vector_to_parameters(torch.tensor([8.0, 8.0]), model.parameters())
    average = WeightAverage(model, start_share=0.25)
    average.swap_out()
    torch.nn.utils.vector_to_parameters(torch.zeros(2), model.parameters())
    for _ in range(3):
        average.update()
    average.swap_in()
    assert [parameter.item() for parameter in model.parameters()] == [2, 0]


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_decay_bounds_the_window(decay):
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAverage(layer, decay=decay)
    average.swap_out()
    for value in [0.0] * 20 + [1.0]:
        torch.nn.init.constant_(layer.weight, value)
        average.update()
    average.swap_in()
    assert layer.weight.item() == 1 - decay
