"""The refiner: looks at a box and its surroundings, and says how good it is and where its sides should be.

Both add-ons end with one. It trains on jittered boxes, so it places sides far better than a dense head does from as
few labels. And it fits a pre-trained detector's boxes to the user's conventions, and to objects under a patch in size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.core.batch import Targets
from dino_extend.core.boxes import generalized_iou, with_sides_moved
from dino_extend.core.free_sizes import Side, length, size_of
from dino_extend.models.layers import in_full_precision
from dino_extend.models.protocol import Losses
from dino_extend.models.supervision import score_targets

WIDTH, HIDDEN = 32, 128
CELLS, CONTEXT = 8, 1.5  # it sees CELLS x CELLS cells over CONTEXT times the box
PIXELS = 4 * CELLS
JITTER = 0.2  # of a box's size: the scale of the errors that it learns to correct
DROPOUT = 0.1
OBJECT_BOXES, PROPOSAL_BOXES = 24, 8  # the most that it trains on, in one image and step
COPIES = 6  # of each labelled box, each jittered differently
GIOU_WEIGHT = 3.0


class TrainingImage(NamedTuple):
    pixels: Tensor  # (1, 3, H, W)
    patches: Tensor  # (1, rows, columns, patch width)
    proposals: Tensor  # (N, 4)
    scores: Tensor  # (N,) of the proposals
    targets: Targets

    @torch.no_grad()
    def jittered_boxes(self) -> Tensor:
        """Of labels and of high-scoring proposals: even one label gives endless examples of geometry."""
        drawn = torch.multinomial(self.scores + 1e-4, min(PROPOSAL_BOXES, len(self.scores)))
        objects = self.targets.objects.boxes[0, : self.targets.counts[0]].repeat(COPIES, 1)
        boxes = torch.cat([objects[torch.randperm(len(objects))[:OBJECT_BOXES]], self.proposals[drawn].float()])
        noise = torch.randn_like(boxes).clamp(-2, 2) * torch.rand_like(boxes[:, :1]) * JITTER
        return with_sides_moved(boxes, noise * boxes[:, 2:].tile(2))


class Refiner(nn.Module):
    def __init__(self, num_classes: int, patch_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(patch_width, WIDTH)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, WIDTH, 3, 2, 1))
        self.tower = nn.Sequential(*(part for _ in range(2) for part in (nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.ReLU())))
        self.hidden = nn.Sequential(nn.Linear(WIDTH * CELLS**2, HIDDEN), nn.LayerNorm(HIDDEN), nn.SiLU())
        self.head = nn.Linear(HIDDEN, 4 + num_classes)
        nn.init.zeros_(self.head.weight)  # untrained, it changes nothing
        nn.init.zeros_(self.head.bias)

    def forward(self, pixels: Tensor, patches: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """For (B, N, 4) boxes: what to add to their logits (B, N, C), and the shifts of their sides (B, N, 4)."""
        return self._look([(pixels, self._reduce(patches), boxes)])

    def loss(self, images: Sequence[TrainingImage]) -> Losses:
        drawn = [(image, image.jittered_boxes()) for image in images]
        groups = [(image.pixels, self._reduce(image.patches), boxes[None]) for image, boxes in drawn]
        (logits,), (shifts,) = self._look(groups, mirror=bool(torch.rand(()) < 0.5))
        each = ((boxes, *score_targets(boxes, image.targets)) for image, boxes in drawn)
        boxes, wanted, known, nearest = map(torch.cat, zip(*each, strict=True))
        refined, is_near = with_sides_moved(boxes, shifts), wanted.amax(1) > 0
        classes = F.binary_cross_entropy_with_logits(logits, wanted, known.float(), reduction="sum")
        l1, giou = (refined - nearest).abs().sum(-1), 1 - generalized_iou(refined, nearest)
        terms = torch.stack([classes, (l1 * is_near).sum(), (giou * is_near).sum()]) / len(logits)
        if not terms.isfinite().all():
            raise FloatingPointError
        return Losses(terms[0] + GIOU_WEIGHT * terms[2], terms[None])

    def _reduce(self, patches: Tensor) -> Tensor:
        """(B, rows, columns, WIDTH). Dropout takes whole channels, by way of the weight, which is cheaper."""
        weight = self.project.weight * F.dropout(torch.ones_like(self.project.weight[0]), DROPOUT, self.training)
        is_cast = torch.is_autocast_enabled(patches.device.type)
        return F.linear(patches if is_cast else patches.to(weight.dtype), weight, self.project.bias)

    def _look(self, groups: Sequence[tuple[Tensor, Tensor, Tensor]], mirror: bool = False) -> tuple[Tensor, Tensor]:
        """As `forward`, for the groups' boxes one after another. Each has pixels, reduced maps and boxes."""
        crops = torch.cat([_crop_pixels(pixels.float(), boxes) for pixels, _, boxes in groups], dim=1).flatten(0, 1)
        cells = torch.cat([_crop_map(maps, boxes) for _, maps, boxes in groups], dim=1).flatten(0, 1)
        sides = torch.cat([boxes[..., 2:] for *_, boxes in groups], dim=1)
        # Each crop is standardised, so that brightness and contrast do not matter.
        crops = crops - crops.mean((2, 3), keepdim=True)
        crops = crops / (crops.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.05)
        crops = crops.to(self.project.weight.dtype).contiguous(memory_format=torch.channels_last)
        cells = self.stem(crops) + cells.permute(0, 3, 2, 1)
        hidden = self.hidden(self.tower(cells.flip(3) if mirror else cells).permute(0, 2, 3, 1).flatten(1))
        output = in_full_precision(self.head, hidden).view(-1, int(sides.shape[1]), self.head.out_features)
        shifts = output[..., [2, 1, 0, 3]] * output.new_tensor([-1, 1, -1, 1]) if mirror else output[..., :4]
        return output[..., 4:], JITTER * shifts * torch.cat([sides, sides], dim=-1)


def _positions(boxes: Tensor, count: int) -> Tensor:
    """(B, N, 2, count): the x and the y of evenly spaced samples over CONTEXT times each box."""
    offsets = ((torch.arange(count, device=boxes.device) + 0.5) / count - 0.5) * CONTEXT
    return boxes[..., :2, None] + offsets * boxes[..., 2:, None]


def _crop_map(maps: Tensor, boxes: Tensor) -> Tensor:
    """(B, N, CELLS across, CELLS down, WIDTH): antialiased bilinear sampling, as two matrix products."""

    def along(axis: int, cells: Side) -> Tensor:  # (B, N, CELLS, cells)
        reach = (cells * (boxes[..., 2 + axis, None, None] * (CONTEXT / CELLS))).clamp(min=1)
        places = cells * _positions(boxes, CELLS)[:, :, axis, :, None] - 0.5
        weights = (1 - (places - torch.arange(cells, device=boxes.device).to(boxes.dtype)).abs() / reach).clamp(min=0)
        return (weights / weights.sum(-1, keepdim=True).clamp(min=1)).to(maps.dtype)

    count, columns = int(boxes.shape[1]), length(maps, 2)
    rows = (along(1, length(maps, 1)).flatten(1, 2) @ maps.flatten(2)).view(-1, count, CELLS, columns, WIDTH)
    return (along(0, columns) @ rows.transpose(2, 3).flatten(3)).view(-1, count, CELLS, CELLS, WIDTH)


def _crop_pixels(pixels: Tensor, boxes: Tensor) -> Tensor:
    """(B, N, 3, PIXELS, PIXELS). As matrix products, this would cost more than the rest of a training step."""
    if torch.jit.is_tracing():
        return _gathered(pixels, boxes)
    x, y = (2 * _positions(boxes, PIXELS) - 1).unbind(2)
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), dim=-1)
    crops = F.grid_sample(pixels, grid.flatten(1, 2).float(), align_corners=False)
    return crops.view(-1, 3, int(boxes.shape[1]), PIXELS, PIXELS).transpose(1, 2)


def _gathered(pixels: Tensor, boxes: Tensor) -> Tensor:
    """`_crop_pixels` without GridSample, which opset 12 lacks and some releases of TensorRT miscompile."""

    def along(axis: int, side: Side) -> list[tuple[Tensor, Tensor]]:  # both neighbours' indices and weights
        places = side * _positions(boxes, PIXELS)[:, :, axis] - 0.5
        neighbours = places.floor(), places.floor() + 1
        inside = (each.clamp(min=0).minimum(side * torch.ones_like(each) - 1) for each in neighbours)
        return [
            (at.long(), (1 - (places - at).abs()) * (at == own)) for at, own in zip(inside, neighbours, strict=True)
        ]

    width, height = size_of(pixels)
    table = pixels.permute(0, 2, 3, 1).reshape(-1, 3)
    first_rows = height * torch.arange(boxes.shape[0], device=boxes.device)[:, None, None]
    crops = [
        table[(width * (first_rows + y))[..., None] + x[:, :, None]].permute(0, 1, 4, 2, 3)
        * (down[..., None] * across[:, :, None])[:, :, None]
        for y, down in along(1, height)
        for x, across in along(0, width)
    ]
    return sum(crops[1:], crops[0])
