"""Tiny backbones of each kind. Tests copy this file beside a spec, as a user's `mine.py`."""

import torch
from torch import nn

TINY_TIMM = "timm:test_resnet"
STEP = {"kernel_size": 3, "stride": 2, "padding": 1}


class Steps(nn.Module):
    """Maps of strides 2 to 32, in the form asked for."""

    def __init__(self, width=4, form="list"):
        super().__init__()
        widths = [3, *(width + level for level in range(5))]
        self.steps = nn.ModuleList(
            nn.Sequential(nn.Conv2d(widths[level], widths[level + 1], **STEP), nn.BatchNorm2d(widths[level + 1]))
            for level in range(5)
        )
        self.dropout, self.classifier, self.form = nn.Dropout(0.25), nn.Linear(widths[-1], 2), form

    def forward(self, x):
        maps = []
        for step in self.steps:
            x = step(x).tanh()
            maps.append(x)
        return {
            "list": maps,
            "tuple": (*maps[::-1], self.classifier(x.mean((2, 3)))),
            "dict": {f"p{level + 1}": one.permute(0, 2, 3, 1) for level, one in enumerate(maps)},
            "single": maps[3],
            "pooled": x.mean((2, 3), keepdim=True),
        }[self.form]


class Merging(Steps):
    def forward(self, x):
        *_, fine, coarse = super().forward(x)
        return fine + nn.functional.interpolate(coarse, scale_factor=2)[:, 1:]


class OneSize(Steps):
    def forward(self, x):
        return super().forward(x + torch.zeros(224, 224))


class Hooked(nn.Module):
    """Collects its maps with forward hooks, whose closures a copy of the module would share."""

    def __init__(self):
        super().__init__()
        self.body, self.maps = Steps(), []
        for step in self.body.steps:
            step.register_forward_hook(lambda _, __, output: self.maps.append(output.tanh()))

    def forward(self, x):
        self.body(x)
        return [self.maps.pop(0) for _ in self.body.steps]


def lazy():
    return nn.LazyConv2d(6, 8, stride=8)


def nothing():
    pass


SHARED = []


def shared():
    SHARED.append(SHARED[0] if SHARED else Steps())
    return SHARED[0]


def keras_classifier(size=64, dropout=0.0):
    """With a fixed input size, and all but the maps' names left to Keras's numbering."""
    from keras import Input, Model, layers

    x = images = Input((size, size, 3))
    for level in range(5):
        x = layers.BatchNormalization()(layers.Conv2D(4 + level, 3, strides=2, padding="same")(x))
        x = layers.Activation("tanh", name=f"c{level + 1}")(layers.SpatialDropout2D(dropout)(x) if dropout else x)
    return Model(images, layers.Dense(2)(layers.Flatten()(x)))


def keras_maps():
    from keras import Model

    classifier = keras_classifier()
    return Model(classifier.input, [classifier.get_layer(name).output for name in ("c3", "c4")])
