"""Factories as users write them, and entries that name them."""

import random

import numpy as np
import torch
from torchvision.transforms import v2


def mine(name, /, **arguments):
    return {"_target_": f"{__file__}:{name}", **arguments}


def vision(name, **arguments):
    return {"_target_": f"torchvision.transforms.v2.{name}", **arguments}


def album(name, **arguments):
    return {"_target_": f"albumentations.{name}", **arguments}


def crop_and_sanitize():
    return v2.Compose([v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()])


def reverse_drop_and_add(label):
    def apply(image, target):
        boxes = torch.cat([target["boxes"][1:].flip(0), torch.tensor([[1.0, 2, 3, 4]])])
        return np.array(image), {"boxes": boxes, "labels": [*target["labels"][1:].flip(0).tolist(), label]}

    return apply


def keep_class(name):
    def apply(image, target):
        kept = torch.tensor([target["class_names"][label] == name for label in target["labels"].tolist()], dtype=bool)
        return image, {"boxes": target["boxes"][kept], "labels": target["labels"][kept]}

    return apply


def patches():
    """A grey patch from each global generator."""

    def apply(image, target):
        for place, draw in enumerate((random.random(), np.random.rand(), torch.rand(1).item())):
            image.paste((int(255 * draw),) * 3, (20 * place, 0, 20 * place + 20, 20))
        return image, target

    return apply


def own_generator():
    generator = np.random.default_rng()
    return lambda image, target: (generator.integers(256, size=(image.height, image.width, 3), dtype=np.uint8), target)


def faulty(fault):
    def with_(**changes):
        return lambda image, target: (image, target | changes)

    normalise = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)])
    return {
        "raises": lambda image, target: target["masks"],
        "no return": lambda image, target: None,
        "only the image": lambda image, target: image,
        "swapped": lambda image, target: (target, image),
        "only boxes": lambda image, target: (image, target["boxes"]),
        "channels last": lambda image, target: (torch.tensor(np.array(image)), target),
        "empty crop": lambda image, target: (image.crop((5, 5, 5, 5)), target),
        "normalises": normalise,
        "fewer boxes": with_(boxes=torch.tensor([[1.0, 2, 3, 4]])),
        "unknown label": with_(boxes=[[1, 2, 3, 4]], labels=[77]),
        "names as labels": with_(boxes=[[1, 2, 3, 4]], labels=["cat"]),
        "reversed box": with_(boxes=[[30, 2, 3, 4]], labels=[1]),
        "nan box": with_(boxes=[[float("nan"), 2, 3, 4]], labels=[1]),
        "not callable": 5,
    }[fault]


def not_a_factory(image, target):
    return image, target
