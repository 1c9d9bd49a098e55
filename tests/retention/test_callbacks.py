import copy

import pytest
import torch
from dino_extend.retention.callbacks import RECENCY, WeightAveraging


def step(layer, average, value):
    average.swap_out()
    with torch.no_grad():
        layer.weight.fill_(value)
    average.update()


def test_recent_steps_count_most_and_the_optimizers_weights_come_back():
    layer = torch.nn.Linear(1, 1)
    frozen = layer.bias.requires_grad_(False).clone()
    average = WeightAveraging(layer)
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
    average, resumed = (WeightAveraging(one, start_share=0.25, anchored=["weight", "bias"]) for one in (layer, twin))
    for value in (1, 5, 2):
        step(layer, average, value)
    twin.load_state_dict(average.averaged_state())
    resumed.resume(average.resume_state())
    for module, running in ((layer, average), (twin, resumed)):
        running.swap_out()
        assert module.weight.item() == 2
        step(module, running, 7)
        running.swap_in()
    assert torch.equal(layer.weight, twin.weight)


def test_only_anchored_weights_keep_a_share_of_their_start():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1, bias=False) for name in ("body", "class_head")})
    torch.nn.utils.vector_to_parameters(torch.tensor([8.0, 8.0]), model.parameters())
    average = WeightAveraging(model, start_share=0.25, anchored=["body.weight"])
    average.swap_out()
    torch.nn.utils.vector_to_parameters(torch.zeros(2), model.parameters())
    for _ in range(3):
        average.update()
    average.swap_in()
    assert [parameter.item() for parameter in model.parameters()] == [2, 0]


def test_a_tied_weight_is_averaged_under_each_of_its_names():
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAveraging(torch.nn.Sequential(layer, layer))
    for value in (1, 3):
        step(layer, average, value)
    state = average.averaged_state()
    assert state["0.weight"].item() == state["1.weight"].item() < layer.weight.item() == 3


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_decay_bounds_the_window(decay):
    layer = torch.nn.Linear(1, 1, bias=False)
    average = WeightAveraging(layer, decay=decay)
    average.swap_out()
    for value in [0.0] * 20 + [1.0]:
        torch.nn.init.constant_(layer.weight, value)
        average.update()
    average.swap_in()
    assert layer.weight.item() == 1 - decay
