"""The input of an opaque base, as its own client makes it. Add-ons see it too, since in a drop-in file they must."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dino_extend.core.batch import Batch, unpadded
from dino_extend.core.detections import DetectorOutput
from dino_extend.core.preprocessing import nearest_fit
from dino_extend.core.resizing import resized

GREY = 114 / 255  # Ultralytics' padding


class Frame(NamedTuple):
    """Where images lie on their canvases. Both are (B or 1, 1, 4), for boxes of centre and size in 0..1."""

    scale: Tensor
    shift: Tensor

    def on_canvas(self, boxes: Tensor) -> Tensor:
        return boxes * self.scale + self.shift

    def in_image(self, output: DetectorOutput) -> DetectorOutput:
        return output._replace(pred_boxes=(output.pred_boxes - self.shift) / self.scale)


@dataclass(frozen=True)
class Canvas:
    size: tuple[int, int] | None = None  # (width, height); None if the base takes any multiple of `step`
    step: int = 1
    letterboxes: bool = False  # if not, it stretches

    def __call__(self, images: Tensor) -> tuple[Tensor, Frame]:
        """From unpadded (B, 3, H, W) images. A canvas comes back as it is."""
        height, width = map(int, images.shape[2:])  # which are tensors in a trace
        outer = self.size or (width + -width % self.step, height + -height % self.step)
        inner = (nearest_fit(width, height, outer) if self.size else (width, height)) if self.letterboxes else outer
        right, bottom = outer[0] - inner[0], outer[1] - inner[1]
        left, top = right // 2, bottom // 2
        canvas = resized(images, inner)
        if right or bottom:
            canvas = F.pad(canvas, (left, right - left, top, bottom - top), value=GREY)
        pixels = torch.tensor([inner * 2, (left, top, 0, 0), outer * 2], device=images.device)[:, None, None]
        return canvas, Frame(*(pixels[:2] / pixels[2]))

    def of_batch(self, batch: Batch) -> Batch:
        if not batch.images.numel():  # it only names the images of an add-on that holds their features
            return batch
        canvases, frames = zip(*(self(one[None]) for one in unpadded(batch.images, batch.padding_mask)), strict=True)
        height, width = map(max, zip(*(one.shape[2:] for one in canvases), strict=True))
        margins = [(0, width - one.shape[3], 0, height - one.shape[2]) for one in canvases]
        images = torch.cat([F.pad(one, margin) for one, margin in zip(canvases, margins, strict=True)])
        inside = [F.pad(torch.ones_like(one[:, 0]), margin) for one, margin in zip(canvases, margins, strict=True)]
        frame, targets = Frame(*map(torch.cat, zip(*frames, strict=True))), batch.targets
        objects, ignored = (
            kind._replace(boxes=frame.on_canvas(kind.boxes)) for kind in (targets.objects, targets.ignored)
        )
        mask = torch.cat(inside) == 0 if len(set(margins)) > 1 else None
        return replace(
            batch, images=images, padding_mask=mask, targets=targets._replace(objects=objects, ignored=ignored)
        )


def each_unpadded(run: Callable[[Tensor], DetectorOutput], images: Tensor, padding_mask: Tensor) -> DetectorOutput:
    outputs = (run(image[None]) for image in unpadded(images, padding_mask))
    return DetectorOutput(*map(torch.cat, zip(*outputs, strict=True)))
