"""The learning-rate schedule, which follows the spec after a resume."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dino_extend.spec import Spec
from dino_extend.spec.values import value_of


def rate_factor(spec: Spec, steps_per_epoch: int, steps: float) -> Callable[[int], float]:
    """What the rates are multiplied by at each of a run's optimiser steps."""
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
    """A checkpoint gives it and its optimiser their progress, but not their settings.

    Otherwise a rate that was lowered after a divergence would be overwritten by the one that caused it.
    """

    def __init__(self, optimiser: Optimizer, factor: Callable[[int], float]) -> None:
        super().__init__(optimiser, factor)
        optimiser.register_load_state_dict_pre_hook(_with_own_settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]  # which counts steps here
        for group, factor in zip(self.optimizer.param_groups, self.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(self.last_epoch)


def _with_own_settings(optimiser: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return state | {"param_groups": optimiser.state_dict()["param_groups"]}
