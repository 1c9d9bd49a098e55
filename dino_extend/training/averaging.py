"""A running average of the weights, which is what gets validated and saved."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

RECENCY = 5  # step t counts in proportion to about t ** RECENCY, so the window grows with the run


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013). Frozen weights are left out, so they keep their bits.

    The module holds either the optimiser's weights or their averages, and this object holds the others.

    `start_share` of the average stays with the starting weights, which keeps what the new pictures do not show
    (Wortsman et al., 2022). Class heads and the weights in `fresh` are exempt: their start is worth nothing.

    A `decay` bounds the window, which makes it an exponential moving average. At 0, only the last step counts.
    """

    def __init__(
        self, module: nn.Module, start_share: float = 0.0, decay: float | None = None, fresh: Collection[str] = ()
    ) -> None:
        self.module = module
        self.least_rate = 0.0 if decay is None else 1 - decay
        self.start_share = start_share
        self.steps = 0
        learning = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        anchored = [
            index
            for index, name in enumerate(learning)
            if start_share and "class_head." not in name and name not in fresh
        ]
        weights = self._weights()
        self._starts = {index: weights[index].clone() for index in anchored}
        self._aside: list[Tensor] = []
        self._module_holds_averages = True

    @torch.no_grad()
    def update(self) -> None:
        """Call after each optimiser step."""
        if self.least_rate == 1 and not (self._starts or self._aside):  # a copy would only repeat the weights
            return
        self.steps += 1
        weights = self._weights()
        self._aside = self._aside or [weight.clone() for weight in weights]
        for index, start in self._starts.items():
            self._starts[index] = start = start.to(weights[index].device)
            weights[index] = weights[index].lerp(start, self.start_share)
        torch._foreach_lerp_(self._aside, weights, max(self.least_rate, (RECENCY + 1) / (self.steps + RECENCY)))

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

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The module must hold the averages that were saved with `state`."""
        self.steps, self._aside = state.get("steps", 0), list(state.get("unaveraged", ()))
        self._module_holds_averages = True

    def _weights(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.module.parameters() if parameter.requires_grad]

    @torch.inference_mode(False)  # validation swaps too, and training must be able to change the result
    def _swap(self) -> None:
        for index, (weight, other) in enumerate(zip(self._weights(), self._aside, strict=False)):
            self._aside[index] = weight.clone()
            weight.copy_(other)
        self._module_holds_averages = not self._module_holds_averages
