"""The optimizer: its parameter groups and their learning rates."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dino_extend.models.protocol import Student
from dino_extend.spec import Spec
from dino_extend.spec.values import keeps_old_classes, value_of

LR_KEYS = {"detector": "lr", "backbone": "lr_backbone", "class_heads": "lr_class_heads", "add_on": "lr_branch"}


def build_optimizer(detector: Student, spec: Spec) -> torch.optim.Optimizer:
    members: dict[str, list[nn.Parameter]] = {group: [] for group in LR_KEYS}
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad:
            members[_group_of(detector, name, spec)].append(parameter)
    groups = [
        {"name": group, "params": members[group], "lr": value_of(spec, f"train.optim.{key}")}
        for group, key in LR_KEYS.items()
        if members[group]
    ]
    optim = spec.train.optim
    if optim.optimizer == "SGD":  # not fused, which would leave its momentum unset if fp16 skipped the first step
        return torch.optim.SGD(groups, momentum=optim.momentum, weight_decay=optim.weight_decay)
    return torch.optim.AdamW(groups, weight_decay=optim.weight_decay, fused=True)


def _group_of(detector: Student, name: str, spec: Spec) -> str:
    group = detector.parameter_group(name)
    has_own_lr = keeps_old_classes(spec) or spec.train.optim.lr_class_heads is not None
    return "detector" if group == "class_heads" and not has_own_lr else group


def lr_factor(spec: Spec, steps_per_epoch: int, steps: float) -> Callable[[int], float]:
    """What the learning rates are multiplied by at each of a run's optimizer steps."""
    optim, warmup = spec.train.optim, value_of(spec, "train.optim.warmup_steps")

    def decay(step: int) -> float:
        epoch = step // steps_per_epoch
        if optim.lr_scheduler == "Cosine":
            progress = min(1, max(0, step - warmup) / max(1, steps - warmup))
            return (1 + math.cos(math.pi * progress)) / 2
        if optim.lr_scheduler == "StepLR":
            return optim.lr_decay ** (epoch // optim.lr_step_size)
        return optim.lr_decay ** bisect_right(sorted(optim.lr_steps), epoch)

    return lambda step: min(1, (step + 1) / (warmup + 1)) * decay(step)


class Schedule(LambdaLR):
    """Restores its own and its optimizer's progress from a checkpoint, but keeps the current settings.

    Otherwise a learning rate that was lowered after a divergence would be overwritten by the one that caused it.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        super().__init__(optimizer, factor)
        optimizer.register_load_state_dict_pre_hook(_with_own_settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]  # which counts steps here
        for group, factor in zip(self.optimizer.param_groups, self.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(self.last_epoch)


def _with_own_settings(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return state | {"param_groups": optimizer.state_dict()["param_groups"]}
