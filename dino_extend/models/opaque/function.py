"""A Python function from images to detections, as a base."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dino_extend.core.boxes import centred
from dino_extend.core.detections import Detections, DetectorOutput, QuerySet
from dino_extend.models.opaque.base import MAX_DETECTIONS, OpaqueBase, as_queries
from dino_extend.models.opaque.canvas import Canvas


@dataclass(frozen=True)
class Function:
    name: str
    detect: Callable[[list[Tensor]], Sequence[Detections]] = field(repr=False)  # of (3, H, W) RGB images in 0..1
    weight_bytes: int = 0  # 0 if they cannot be seen
    # Nothing shows whether a function has changed, so no other run may reuse its results.
    cache_salt: str = field(default_factory=secrets.token_hex, init=False, compare=False, repr=False)

    num_queries, feature_map_names = MAX_DETECTIONS, ()

    def summary(self) -> dict[str, str]:
        return {"function": self.name}


class FunctionBase(OpaqueBase):
    def __init__(self, function: Function, classes: Sequence[str]) -> None:
        super().__init__()
        self.function, self.classes, self.canvas = function, list(classes), Canvas()
        self.cache_salt = function.cache_salt
        self.query_sets = (QuerySet(MAX_DETECTIONS, tuple(range(len(classes)))),)

    def detect(self, canvases: Tensor) -> tuple[DetectorOutput, list[Tensor]]:
        sides, outputs = torch.tensor([canvases.shape[3], canvases.shape[2]] * 2), []
        with torch.autocast(canvases.device.type, enabled=False):
            # Copies, since the add-ons read the images next.
            for found in self.function.detect(list(canvases.to("cpu", torch.float32, copy=True))):
                boxes, scores, labels = map(torch.from_numpy, (found.boxes, found.scores, found.labels))
                outputs.append(as_queries(centred(boxes / sides), scores, labels, MAX_DETECTIONS, len(self.classes)))
        return DetectorOutput(*map(torch.cat, zip(*outputs, strict=True))), []

    def weight_bytes(self) -> int:
        return self.function.weight_bytes
