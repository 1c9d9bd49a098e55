"""What a model's add-ons cost beside its base."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from rich.filesize import decimal
from torch import Tensor, nn

from dino_extend.models.extended import Extended

SECONDS, MAX_RUNS = 3.0, 10  # timing stops at the first of these, and the least time counts


class Cost(NamedTuple):
    base_seconds: float  # for one image
    seconds: float  # with the add-ons
    device: str
    base_bytes: int
    add_on_bytes: int  # of their files
    encoder_bytes: int

    def __str__(self) -> str:
        encoders = f", and {decimal(self.encoder_bytes)} of encoders that all add-ons of this kind share"
        base = f" beside the base's {decimal(self.base_bytes)}"
        return (
            f"Time: {1000 * self.seconds:,.0f} ms an image on this {self.device}, "
            f"{self.seconds / self.base_seconds:.1f} times the base's.\n"
            f"Size: {decimal(self.add_on_bytes)}{base * bool(self.base_bytes)}"
            f"{encoders * bool(self.encoder_bytes)}."
        )


@torch.no_grad()
def measure_cost(model: Extended, image: Tensor, files: Sequence[Path]) -> Cost:
    """`image` (3, H, W) is an input of the model, on its device."""
    images, (base, whole) = image[None], (list[float](), list[float]())
    model.eval().base(images)  # a first run is slower, and a large model gets only one more
    while sum(base + whole) < SECONDS and len(base) < MAX_RUNS:
        for times, part in ((whole, model), (base, model.base)):
            start = time.perf_counter()
            part(images).pred_logits.cpu()
            times.append(time.perf_counter() - start)
    device, size = "GPU" if image.is_cuda else "CPU", sum(path.stat().st_size for path in files)
    return Cost(min(base), min(whole), device, model.base.weight_bytes(), size, _bytes(model.encoders))


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
