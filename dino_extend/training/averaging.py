"""A running average of the weights, which is what gets validated and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

RECENCY = 5  # step t counts in proportion to about t ** RECENCY, so the window grows with the run


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013). Frozen weights are left out, so they keep their bits."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.averages: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Call after optimiser step number `step`, counted from 1."""
        if not self.averages:
            self.averages = {name: value.clone() for name, value in self.live().items()}
        torch._foreach_lerp_(self._averages_on_device(), list(self.live().values()), (RECENCY + 1) / (step + RECENCY))

    def live(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self.module.named_parameters() if value.requires_grad}

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the module's weights and their averages."""
        for live, average in zip(self.live().values(), self._averages_on_device(), strict=False):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def _averages_on_device(self) -> list[Tensor]:
        device = next(self.module.parameters()).device
        self.averages = {name: value.to(device) for name, value in self.averages.items()}
        return list(self.averages.values())

    def settle(self) -> None:
        """Give the module the averages for good."""
        self.module.load_state_dict(self.averages, strict=False)

    def restore(self, unaveraged: dict[str, Tensor]) -> None:
        """Go on from a checkpoint, whose averages the module holds now."""
        self.averages = {name: value.clone() for name, value in self.live().items()} if unaveraged else {}
        self.module.load_state_dict(unaveraged, strict=False)
