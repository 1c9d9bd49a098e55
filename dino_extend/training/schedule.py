"""A learning-rate schedule that follows the spec after a resume."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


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
