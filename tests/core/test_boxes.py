import torch
from torchvision.ops import box_convert, generalized_box_iou

from dino_extend.core.boxes import PENALTY, generalized_iou, soft_nms


def test_generalized_iou_is_torchvisions():
    boxes = torch.rand(9, 4, generator=torch.Generator().manual_seed(0)) + 0.01
    corners = box_convert(boxes, "cxcywh", "xyxy")
    torch.testing.assert_close(generalized_iou(boxes[:, None], boxes), generalized_box_iou(corners, corners))


def test_soft_nms_penalises_only_the_lower_scoring_duplicate_per_class():
    boxes = torch.tensor([[[0.3, 0.3, 0.2, 0.2], [0.31, 0.3, 0.2, 0.2], [0.4, 0.3, 0.2, 0.2]]])
    logits = torch.tensor([[[2.0, 0.0], [1.0, 3.0], [-1.0, -1.0]]])
    assert (logits - soft_nms(logits, boxes)).tolist() == [[[0, PENALTY], [PENALTY, 0], [0, 0]]]
