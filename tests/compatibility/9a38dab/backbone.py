"""The backbone of factory.pth."""

from torch import nn


class Backbone(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stages = nn.ModuleList([nn.Conv2d(3, width, 8, 8), *(nn.Conv2d(width, width, 2, 2) for _ in range(2))])

    def forward(self, images):
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]).tanh())
        return maps[1:]
