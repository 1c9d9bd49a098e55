import torch
from torch import nn

from dino_extend.retention.projection import Projection, _shrinkage


def test_a_layer_learns_on_new_inputs_and_hardly_changes_on_the_old():
    torch.manual_seed(0)
    old, new = torch.randn(2, 200, 8)
    old[:, 4:] = 0  # the old domain uses half of the directions, and the new one all

    def changes(projected):
        layer = nn.Linear(8, 1, bias=False)
        nn.init.zeros_(layer.weight)
        optimizer = torch.optim.Adam(layer.parameters(), 0.01)
        if projected:
            Projection({layer.weight: _shrinkage(old.T @ old)}).attach(optimizer)
        for _ in range(30):
            optimizer.zero_grad()
            (layer(new)[:, 0] - new.sum(1)).square().mean().backward()
            optimizer.step()
        return layer(old).std().item(), layer.weight[0, 4:].mean().item()

    (free_drift, free_learnt), (drift, learnt) = changes(False), changes(True)
    assert drift < free_drift / 10
    assert learnt > 0.9 * free_learnt > 0
