"""Keeps each layer's updates out of the directions that the old domain's inputs take (Wang et al., 2021).

Distillation pulls the outputs back once they have drifted, and each of its steps is noisy. A projected update hardly
moves them in the first place, so the learning rate can be several times higher.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dino_extend.core.devices import map_across_ranks
from dino_extend.core.progress import with_progress
from dino_extend.data.images import UnreadableImageError, open_image
from dino_extend.models.protocol import Network
from dino_extend.retention.teacher import Teacher

MAX_IMAGES = 128
RIDGE = 0.1  # of the inputs' mean energy. A direction that has less keeps most of its update


@dataclass(frozen=True)
class Projection:
    matrices: Mapping[Tensor, Tensor]  # (inputs, inputs), by the weight whose updates it multiplies

    @staticmethod
    def of(student: Network, teacher: Teacher, paths: Sequence[Path]) -> "Projection":
        """`paths` show the old domain. All ranks must call this together, and get the first one's result."""
        (matrices,) = map_across_ranks(lambda share: [_matrices(teacher, each) for each in share], [paths[:MAX_IMAGES]])
        weights = {name: layer.weight for name, layer in student.projected_layers().items() if name in matrices}
        return Projection({weight: matrices[name].to(weight.device) for name, weight in weights.items()})

    def attach(self, optimizer: Optimizer) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight in self.matrices]
        before: dict[Tensor, Tensor] = {}

        @torch.no_grad()
        def project(*_: object) -> None:
            for weight in weights:
                start = before.pop(weight)
                weight.copy_(start + ((weight - start).flatten(1) @ self.matrices[weight]).view_as(weight))

        optimizer.register_step_pre_hook(lambda *_: before.update({each: each.detach().clone() for each in weights}))
        optimizer.register_step_post_hook(project)


@torch.no_grad()
def _matrices(teacher: Teacher, paths: Sequence[Path]) -> dict[str, Tensor]:
    model, moments = teacher.load_base(), dict[str, Tensor]()

    def add(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = (inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]).flatten(0, -2)
        moments[name] = moments.get(name, 0) + rows.T @ rows / len(rows)

    with ExitStack() as hooks:
        for name, layer in model.projected_layers().items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        for path in with_progress(paths, "Measuring the old domain"):
            with suppress(UnreadableImageError):  # training reports an unreadable image
                image = open_image(path, teacher.preprocessing.deep_pixels)
                model(teacher.preprocessing(image)[None].to(teacher.device))
    return {name: _shrinkage(moment).cpu() for name, moment in moments.items()}


def _shrinkage(moment: Tensor) -> Tensor:
    """Scales an eigenvector of `moment` with the energy e by ridge / (e + ridge)."""
    ridge = RIDGE * moment.diagonal().mean().clamp(min=torch.finfo().tiny)
    return torch.linalg.inv(moment / ridge + torch.eye(len(moment), device=moment.device))
