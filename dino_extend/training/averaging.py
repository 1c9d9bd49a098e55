"""A running average of the weights, which is what gets validated and saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

RECENCY = 5  # step t counts in proportion to about t ** RECENCY, so the window grows with the run


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013). Frozen weights are left out, so they keep their bits.

    The module holds either the optimiser's weights or their averages, and this object holds the others.
    To resume, give it `state_dict()`'s entries, and a module that holds the averages.
    """

    def __init__(self, module: nn.Module, steps: int = 0, unaveraged: Sequence[Tensor] = ()) -> None:
        self.module = module
        self.steps = steps
        self._aside = list(unaveraged)
        self._module_holds_averages = True

    @torch.no_grad()
    def update(self) -> None:
        """Call after each optimiser step."""
        self.steps += 1
        self._aside = self._aside or [weight.clone() for weight in self._weights()]
        torch._foreach_lerp_(self._aside, self._weights(), (RECENCY + 1) / (self.steps + RECENCY))

    def swap_in(self) -> None:
        """Give the module the averages."""
        if not self._module_holds_averages:
            self._swap()

    def swap_out(self) -> None:
        """Give the module the optimiser's weights back."""
        if self._module_holds_averages:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        self.swap_in()
        return {"steps": self.steps, "unaveraged": self._aside}

    def _weights(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.module.parameters() if parameter.requires_grad]

    @torch.inference_mode(False)  # validation swaps too, and training must be able to change the result
    def _swap(self) -> None:
        for index, (weight, other) in enumerate(zip(self._weights(), self._aside, strict=False)):
            self._aside[index] = weight.clone()
            weight.copy_(other)
        self._module_holds_averages = not self._module_holds_averages
