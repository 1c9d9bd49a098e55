"""The refiner: looks at a box and its surroundings, and says how good it is and where its sides should be.

A proposal's box follows other people's conventions, and is too coarse for an object under a patch in size.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dino_extend.models.layers import in_full_precision

WIDTH, HIDDEN = 32, 128
CELLS, CONTEXT = 8, 1.5  # it sees CELLS x CELLS cells over CONTEXT times the box
PIXELS = 4 * CELLS
JITTER = 0.2  # of a box's size: the scale of the errors that it learns to correct
DROPOUT = 0.1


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

    def reduce(self, patches: Tensor) -> Tensor:
        """(B, G, G, WIDTH). Dropout takes whole channels, by way of the weight, which is cheaper."""
        weight = self.project.weight * F.dropout(torch.ones_like(self.project.weight[0]), DROPOUT, self.training)
        is_cast = torch.is_autocast_enabled(patches.device.type)
        return F.linear(patches if is_cast else patches.float(), weight, self.project.bias)

    def forward(self, groups: Sequence[tuple[Tensor, Tensor, Tensor]], mirror: bool = False) -> tuple[Tensor, Tensor]:
        """Logits (B, N, C) and shifts of the sides (B, N, 4), for the groups' boxes one after another.

        Each group has pixels (B, 3, H, W), reduced maps and boxes (B, n, 4).
        """
        crops = torch.cat([_crop_pixels(pixels.float(), boxes) for pixels, _, boxes in groups], dim=1).flatten(0, 1)
        cells = torch.cat([_crop_map(maps, boxes) for _, maps, boxes in groups], dim=1).flatten(0, 1)
        sides = torch.cat([boxes[..., 2:] for *_, boxes in groups], dim=1)
        # Each crop is standardised, so that brightness and contrast do not matter.
        crops = crops - crops.mean((2, 3), keepdim=True)
        crops = crops / (crops.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.05)
        cells = self.stem(crops.contiguous(memory_format=torch.channels_last)) + cells.permute(0, 3, 2, 1)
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
    grid, count = int(maps.shape[1]), int(boxes.shape[1])
    reach = (boxes[..., 2:, None, None] * (grid * CONTEXT / CELLS)).clamp(min=1)
    distances = (grid * _positions(boxes, CELLS)[..., None] - 0.5 - torch.arange(grid, device=boxes.device)).abs()
    weights = (1 - distances / reach).clamp(min=0)
    across, down = (weights / weights.sum(-1, keepdim=True).clamp(min=1)).unbind(2)  # (B, N, CELLS, G)
    rows = (down.flatten(1, 2) @ maps.flatten(2)).view(-1, count, CELLS, grid, WIDTH)
    return (across @ rows.transpose(2, 3).flatten(3)).view(-1, count, CELLS, CELLS, WIDTH)


def _crop_pixels(pixels: Tensor, boxes: Tensor) -> Tensor:
    """(B, N, 3, PIXELS, PIXELS). As matrix products, this would cost more than the rest of a training step."""
    x, y = (2 * _positions(boxes, PIXELS) - 1).unbind(2)
    grid = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), dim=-1)
    crops = F.grid_sample(pixels, grid.flatten(1, 2), align_corners=False)
    return crops.view(-1, 3, int(boxes.shape[1]), PIXELS, PIXELS).transpose(1, 2)
