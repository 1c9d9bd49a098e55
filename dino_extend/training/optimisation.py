"""The optimiser: its parameter groups and their learning rates."""

import torch
from torch import nn

from dino_extend.model import Detector
from dino_extend.spec import Spec
from dino_extend.spec.values import keeps_old_classes, value_of

RATE_KEYS = {"detector": "lr", "backbone": "lr_backbone", "class_heads": "lr_class_heads", "branch": "lr_branch"}


def build_optimiser(detector: Detector, spec: Spec) -> torch.optim.Optimizer:
    members: dict[str, list[nn.Parameter]] = {group: [] for group in RATE_KEYS}
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad:
            members[_group_of(name, spec)].append(parameter)
    groups = [
        {"name": group, "params": members[group], "lr": value_of(spec, f"train.optim.{key}")}
        for group, key in RATE_KEYS.items()
        if members[group]
    ]
    optim = spec.train.optim
    if optim.optimizer == "SGD":  # not fused, which would leave its momentum unset if fp16 skipped the first step
        return torch.optim.SGD(groups, momentum=optim.momentum, weight_decay=optim.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=optim.weight_decay, fused=True)


def _group_of(name: str, spec: Spec) -> str:
    if name.startswith("backbone."):
        return "backbone"
    if "class_head." in name and (keeps_old_classes(spec) or spec.train.optim.lr_class_heads is not None):
        return "class_heads"
    return "branch" if name.startswith("branches.") else "detector"
