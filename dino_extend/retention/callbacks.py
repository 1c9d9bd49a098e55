"""The Lightning callbacks that turn the optimizer's weights into the final ones: averaging, and the head refit."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import torch
from pytorch_lightning import Trainer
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

    def on_train_batch_start(self, *_: Any) -> None:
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

    def resume(self, state: Mapping[str, Any]) -> None:
        """The model must hold the averages that were saved with `state`."""
        self.steps = state.get("steps", 0)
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


class HeadRefit(Callback):
    """Refits the averaged model's output layers when training ends. A longer run undoes that.

    List it before `averaging`, so that the refit is undone before the averages are swapped out.
    """

    def __init__(self, averaging: WeightAveraging, refit: Callable[[], None] | None) -> None:
        self.averaging, self.refit = averaging, refit
        self._replaced: dict[str, Tensor] = {}  # the tensors as they were before, by name

    @torch.no_grad()
    def on_train_batch_start(self, *_: Any) -> None:
        weights = self.averaging.tensors() if self._replaced else {}
        for name, tensor in self._replaced.items():
            # Resume records 1 and 2 name a tensor within its head.
            weights[min((full for full in weights if f".{full}".endswith(f".{name}")), key=len)].copy_(tensor)
        self._replaced = {}

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_last_of_run = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if is_last_of_run or trainer.global_step == trainer.max_steps:
            self.apply()

    def apply(self) -> None:
        self.averaging.swap_in()
        if self.refit and not self._replaced:
            weights = self.averaging.tensors()
            before = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
            self.refit()
            self._replaced = {name: old for name, old in before.items() if not torch.equal(old, weights[name].cpu())}

    def resume_state(self) -> dict[str, Tensor]:
        return self._replaced

    def resume(self, state: Mapping[str, Tensor]) -> None:
        self._replaced = dict(state)
