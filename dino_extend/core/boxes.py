"""IoU, GIoU, IoA and NMS for (..., 4) boxes given as centre x, centre y, width, height.

The overlaps broadcast, so they serve both pairs and matrices. torchvision's paired form would force a host sync.
"""

import torch
from torch import Tensor

EPS = 1e-12

NMS_IOU = 0.6
PENALTY = 5.0  # logits; a duplicate is pushed far down the ranking, and stays finite
MATRIX_IOU, MATRIX_SLOPE = 0.3, 10.0  # a box loses so many logits for each unit of IoU over that


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared = _intersection(a, b)
    return shared / (_area(a) + _area(b) - shared + EPS)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    (a_low, a_high), (b_low, b_high) = _corners(a), _corners(b)
    hull = _product(torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)) + EPS
    shared = _intersection(a, b)
    union = _area(a) + _area(b) - shared + EPS
    return shared / union - (hull - union) / hull


def box_ioa(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over the area of `a`."""
    return _intersection(a, b) / (_area(a) + EPS)


def with_sides_moved(boxes: Tensor, shifts: Tensor) -> Tensor:
    """`shifts` (..., 4) are of the left, top, right and bottom."""
    low, high = _corners(boxes)
    return _of_corners(low + shifts[..., :2], high + shifts[..., 2:])


def clipped(boxes: Tensor) -> Tensor:
    """To the image, which is 0..1."""
    return _of_corners(*(corner.clamp(0, 1) for corner in _corners(boxes)))


def centred(corners: Tensor) -> Tensor:
    """From left, top, right and bottom."""
    return _of_corners(corners[..., :2], corners[..., 2:])


def cornered(boxes: Tensor) -> Tensor:
    """The reverse of `centred`."""
    return torch.cat(_corners(boxes), dim=-1)


def _of_corners(low: Tensor, high: Tensor) -> Tensor:
    return torch.cat([(low + high) / 2, (high - low).clamp(min=0)], dim=-1)


def _intersection(a: Tensor, b: Tensor) -> Tensor:
    (a_low, a_high), (b_low, b_high) = _corners(a), _corners(b)
    return _product((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0))


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2


def _area(boxes: Tensor) -> Tensor:
    return _product(boxes[..., 2:])


def _product(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def penalise_duplicates(logits: Tensor, boxes: Tensor, slack: float = 0.0) -> Tensor:
    """Per-class NMS in a form that exports: lowers the logits (B, Q, C) of a box (B, Q, 4) that overlaps a better one.

    `slack` is added to both comparisons.
    """
    same_box = iou(boxes[:, :, None], boxes[:, None]) > NMS_IOU + slack  # (B, Q, Q)
    outscored = logits[:, :, None] + slack < logits[:, None]  # (B, Q, Q, C)
    if slack < 0:
        same_box &= ~torch.eye(boxes.shape[1], dtype=torch.bool, device=boxes.device)
    return logits - PENALTY * (same_box[..., None] & outscored).any(2)


def suppress_duplicates(logits: Tensor, boxes: Tensor, slack: float = 0.0) -> Tensor:
    """As `penalise_duplicates`, but even the duplicate of a certain object ends under a score of 0.5."""
    lowered = penalise_duplicates(logits, boxes, slack)
    return torch.where(lowered < logits, lowered.clamp(max=-1), logits)


def matrix_nms(logits: Tensor, boxes: Tensor, slack: float = 0.0) -> Tensor:
    """As `suppress_duplicates`, but a box loses more, the more it overlaps a better one (Wang et al., 2020)."""
    overlaps = iou(boxes[:, :, None], boxes[:, None]) * (1 - torch.eye(int(boxes.shape[1]), device=boxes.device))
    outscored = logits[:, :, None] + slack < logits[:, None]  # (B, Q, Q, C)
    excess = ((overlaps[..., None] * outscored).amax(2) - MATRIX_IOU).clamp(min=0)
    # The second term keeps the duplicates of even the surest object under a logit of 0, before any calibration.
    return logits - MATRIX_SLOPE * excess - logits.clamp(min=0) * (excess / MATRIX_IOU).clamp(max=1)


def cell_shares(boxes: Tensor, rows: int, columns: int, zoom: float = 1.0) -> Tensor:
    """(B, N, rows * columns): each grid cell's share of each box, enlarged `zoom` times about its centre."""

    def along(axis: int, cells: int) -> Tensor:
        centres, reach = cells * boxes[..., axis, None], cells * (zoom / 2 * boxes[..., 2 + axis, None])
        edges = torch.arange(cells, device=boxes.device).to(boxes.dtype)
        cover = (torch.minimum(centres + reach, edges + 1) - torch.maximum(centres - reach, edges)).clamp(min=0) + 1e-6
        return cover / cover.sum(-1, keepdim=True)

    return (along(1, rows)[..., None] * along(0, columns)[:, :, None]).flatten(2)
