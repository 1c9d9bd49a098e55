"""The optimiser and its schedule."""

from bisect import bisect_right
from collections.abc import Callable

import torch
from torch import nn

from dino_extend.model import Detector
from dino_extend.spec.train import OptimSpec

CLASS_HEAD_BOOST = 10.0
BRANCH_BOOST = 3.0  # a branch has nothing to forget
WARMUP_STEPS = 10


def build_optimiser(detector: Detector, spec: OptimSpec, *, boost: bool, fused: bool) -> torch.optim.Optimizer:
    """With `boost`, class heads learn faster: a new row has far to go, and Adam's steps are small."""
    rates = {"detector": spec.lr, "backbone": spec.lr_backbone}
    rates |= {"class_heads": spec.lr * CLASS_HEAD_BOOST, "branch": spec.lr * BRANCH_BOOST}
    members: dict[str, list[nn.Parameter]] = {group: [] for group in rates}
    for name, parameter in detector.named_parameters():
        if parameter.requires_grad:
            members[_group_of(name, boost)].append(parameter)
    groups = [{"name": group, "params": members[group], "lr": rate} for group, rate in rates.items() if members[group]]
    if spec.optimizer == "SGD":
        return torch.optim.SGD(groups, momentum=spec.momentum, weight_decay=spec.weight_decay, fused=fused)
    return torch.optim.AdamW(groups, weight_decay=spec.weight_decay, fused=fused)


def _group_of(name: str, boost: bool) -> str:
    if name.startswith("backbone."):
        return "backbone"
    if boost and "class_head." in name:
        return "class_heads"
    return "branch" if name.startswith("branches.") else "detector"


def rate_factor(spec: OptimSpec, steps_per_epoch: int, warmup_steps: int) -> Callable[[int], float]:
    """What the rates are multiplied by at each optimiser step."""

    def factor(step: int) -> float:
        epoch = step // steps_per_epoch
        drops = (
            epoch // spec.lr_step_size if spec.lr_scheduler == "StepLR" else bisect_right(sorted(spec.lr_steps), epoch)
        )
        return min(1, (step + 1) / (warmup_steps + 1)) * spec.lr_decay**drops

    return factor
