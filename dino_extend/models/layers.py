"""Shared layers, activation checkpointing and positional encodings."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dino_extend.ops import linear

SLICE_ELEMENTS = 2**22  # 16 MB in fp32; smaller slices make slower products


class Linear(nn.Linear):
    """For the layers that see every token, and so take most of the time."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Conv(nn.Conv2d):
    """A convolution on (B, H, W, C) maps, the layout that norms and linear layers want."""

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel_size == (1, 1):
            return linear(x, self.weight.flatten(1), self.bias)
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class MLP(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = F.relu(layer(x))
        return last(x)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.expand = Linear(width, hidden_width)
        self.dropout = nn.Dropout(0.0)
        self.reduce = Linear(hidden_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return in_slices(self._mlp, x, self.expand.out_features)

    def _mlp(self, rows: Tensor) -> Tensor:
        return self.reduce(self.dropout(self.expand(rows).relu_()))


def in_slices(mlp: Callable[[Tensor], Tensor], x: Tensor, hidden_width: int) -> Tensor:
    """`mlp` of each token of `x`. A CPU takes a slice at a time, so that the hidden layer stays in its cache."""
    rows = x.flatten(0, -2)  # so that the hidden layer is no view, which autograd would copy to change in place
    eager_on_cpu = x.is_cpu and not (torch.jit.is_tracing() or torch.compiler.is_compiling())
    count = math.ceil(len(rows) * hidden_width / SLICE_ELEMENTS) if eager_on_cpu else 1
    return (torch.cat([mlp(part) for part in rows.chunk(count)]) if count > 1 else mlp(rows)).view(x.shape)


class Recomputable(nn.Module):
    """A block that supports activation checkpointing and `torch.compile`.

    Both apply only where gradients are on, so validation is bit-identical to a loaded model.
    """

    recompute = False
    compiled = False

    def __call__(self, *args: Any) -> Any:
        # In evaluation mode too: a frozen block is in it, yet carries the gradients of the blocks before.
        if not torch.is_grad_enabled():
            return super().__call__(*args)
        run = partial(_compile(type(self).forward), self) if self.compiled else super().__call__
        if not self.recompute:
            return run(*args)
        return checkpoint(run, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _held_statistics(self)))


@cache
def _compile(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Once for all blocks of a kind, and for all image sizes."""
    return torch.compile(forward, dynamic=True)


@contextmanager
def _held_statistics(block: nn.Module) -> Iterator[None]:
    """Keeps batch norms from counting a recomputed batch twice."""
    momenta = {norm: norm.momentum for norm in batch_norms(block)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Restores each module's own mode, since frozen parts of a model in training stay in evaluation mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def batch_norms(module: nn.Module) -> list[nn.BatchNorm2d | nn.SyncBatchNorm]:
    return [part for part in module.modules() if isinstance(part, nn.BatchNorm2d | nn.SyncBatchNorm)]


def guard_layer_norms(model: nn.Module) -> None:
    """Makes layer norms train in fp32 under a CPU's autocast, as they do under a GPU's.

    A CPU sums their gradients token by token in the input's type, and a bf16 sum stops growing after a few hundred.
    """
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.register_forward_pre_hook(_widen_to_learn)


def _widen_to_learn(norm: nn.LayerNorm, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    learning = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in norm.parameters())
    return tuple(x.to(norm.weight.dtype) for x in inputs) if learning and torch.is_autocast_enabled("cpu") else inputs


def in_full_precision(module: nn.Module, x: Tensor) -> Tensor:
    """Runs `module` outside autocast: half precision cannot place a box to the pixel, or rank close scores."""
    with torch.autocast(x.device.type, enabled=False):
        return module(x.to(next(module.parameters()).dtype))


def inverse_sigmoid(x: Tensor, eps: float) -> Tensor:
    x = x.clamp(0, 1)
    return (x.clamp(min=eps) / (1 - x).clamp(min=eps)).log()


def sine_encoding(positions: Tensor, features: int, temperature: float = 10000) -> Tensor:
    """(...) positions in 0..1 -> (..., features), sines and cosines in turn."""
    exponents = torch.arange(0, features, 2, device=positions.device, dtype=positions.dtype) / features
    angles = (positions * (2 * math.pi))[..., None] / temperature**exponents
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def grid_encoding(
    valid: Tensor, features: int, temperature_h: float = 10000, temperature_w: float = 10000, offset: float = 0
) -> Tensor:
    """(B, H, W), 1 on the image and 0 on padding -> (B, H, W, features), y before x."""
    y, x = valid.cumsum(1), valid.cumsum(2)
    y, x = (y + offset) / (y[:, -1:] + 1e-6), (x + offset) / (x[:, :, -1:] + 1e-6)
    return torch.cat(
        [sine_encoding(y, features // 2, temperature_h), sine_encoding(x, features // 2, temperature_w)], dim=-1
    )


def box_encoding(boxes: Tensor, features: int) -> Tensor:
    """(..., 4) centre x, centre y, width, height -> (..., 4 * features), in the order y, x, width, height."""
    x, y, width, height = boxes.unbind(-1)
    return sine_encoding(torch.stack([y, x, width, height], dim=-1), features).flatten(-2)
