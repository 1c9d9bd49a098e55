"""The layers that turn a query into class logits and a box."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.model.layers import MLP

PRIOR_LOGIT = -math.log(99)  # a score of 0.01, so that background does not swamp the first steps


class ClassHead(nn.Linear):
    """One logit per row, or only those of `active_rows`."""

    active_rows: Tensor | None

    def __init__(self, width: int, num_classes: int, active_rows: Sequence[int] | None = None) -> None:
        super().__init__(width, num_classes)
        nn.init.constant_(self.bias, PRIOR_LOGIT)
        self.register_buffer(
            "active_rows", None if active_rows is None else torch.tensor(active_rows), persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.active_rows is None:
            return super().forward(x)
        # Rows are picked before the product, since a product of another shape may round differently.
        return F.linear(x, self.weight[self.active_rows], self.bias[self.active_rows])


class BoxHead(MLP):
    """A correction to a box's logits, which starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, width, 4)
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
