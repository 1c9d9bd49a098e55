"""The Lightning callback that turns the optimizer's weights into the final ones."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dino_extend.lightning_bases import Callback

RECENCY = 5  # step t counts in proportion to about t ** RECENCY, so the window grows with the run


class WeightAveraging(Callback):
    """Polynomial-decay averaging (Shamir and Zhang, 2013). Frozen weights are left out, so they stay bit-identical.

    The model holds the optimizer's weights during training steps, and their averages in validation and afterwards.

    Args:
        model: What is averaged.
        decay: Bounds the window, as in an exponential moving average. At 0, only the last step counts.
        start_share: The starting weights' share in the average. This reduces forgetting of what the new images
            do not show (Wortsman et al., 2022).
        anchored: The parameters to which `start_share` applies.
    """

    def __init__(
        self, model: nn.Module, decay: float | None = None, start_share: float = 0.0, anchored: Collection[str] = ()
    ) -> None:
        self.model, self.start_share = model, start_share
        self.min_rate = 0.0 if decay is None else 1 - decay
        self.steps = 0
        weights = self._weights().items()
        self.starts = {name: weight.clone() for name, weight in weights if start_share and name in anchored}
        self._other_set: dict[str, Tensor] = {}  # the averages or the optimizer's weights: whichever the model lacks
        self._model_holds_averages = True
        self._before_refit: dict[str, Tensor] = {}

    def on_train_batch_start(self, *_: Any) -> None:
        while self._before_refit:
            (name, tensor), weights = self._before_refit.popitem(), self._weights()
            weights[min((full for full in weights if f".{full}".endswith(f".{name}")), key=len)].copy_(tensor)
        self.swap_out()

    def on_validation_start(self, *_: Any) -> None:
        self.swap_in()

    def on_train_end(self, *_: Any) -> None:
        self.swap_in()

    @torch.no_grad()
    def update(self) -> None:
        """Call after each optimizer step. Lightning has no callback hook there."""
        if self.min_rate == 1 and not (self.starts or self._other_set):  # a copy would only repeat the weights
            return
        self.steps += 1
        weights = self._weights()
        self._other_set = self._other_set or {name: weight.clone() for name, weight in weights.items()}
        for name, start in self.starts.items():
            self.starts[name] = start = start.to(weights[name].device)
            weights[name] = weights[name].lerp(start, self.start_share)
        rate = max(self.min_rate, (RECENCY + 1) / (self.steps + RECENCY))
        torch._foreach_lerp_(list(self._other_set.values()), list(weights.values()), rate)

    def swap_in(self) -> None:
        """Load the averages into the model."""
        if not self._model_holds_averages:
            self._swap()

    def swap_out(self) -> None:
        """Restore the optimizer's weights in the model."""
        if self._model_holds_averages:
            self._swap()

    def averaged_state(self) -> dict[str, Tensor]:
        """The model's state dict with the averages in it. The model itself is left as it is."""
        state = self.model.state_dict()
        if not self._model_holds_averages:
            model, tensors = self.model, self.tensors()
            averages = {tensors[name]: average for name, average in self._other_set.items()}
            # A tied weight has several names.
            names = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
            state |= {name: averages[weight] for name, weight in names if weight in averages}
        return state

    def resume_state(self) -> dict[str, Any]:
        unaveraged = self._weights() if self._other_set and not self._model_holds_averages else self._other_set
        return {"steps": self.steps, "unaveraged": [weight.clone() for weight in unaveraged.values()]}

    def resume(self, state: Mapping[str, Any], before_refit: Mapping[str, Tensor] | None = None) -> None:
        """The model must hold the averages that were saved with `state`.

        Resume records 1 and 2 end with a refitted head. A further step starts from its tensors `before_refit`.
        """
        self.steps, self._before_refit = state.get("steps", 0), dict(before_refit or {})
        self._other_set = dict(zip(self._weights(), state.get("unaveraged", ()), strict=False))
        self._model_holds_averages = True

    def tensors(self) -> dict[str, Tensor]:
        """The model's own tensors that are averaged."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.tensors().items()}

    @torch.inference_mode(False)  # validation swaps too, and training must be able to change the result
    def _swap(self) -> None:
        weights = self._weights()
        for name, other in self._other_set.items():
            self._other_set[name] = weights[name].clone()
            weights[name].copy_(other)
        self._model_holds_averages = not self._model_holds_averages
