import torch
from torchvision.ops import box_convert, generalized_box_iou

from dino_extend.core.boxes import PENALTY, generalized_iou, penalise_duplicates


def test_generalized_iou_is_torchvisions():
    boxes = torch.rand(9, 4, generator=torch.Generator().manual_seed(0)) + 0.01
    corners = box_convert(boxes, "cxcywh", "xyxy")
    torch.testing.assert_close(generalized_iou(boxes[:, None], boxes), generalized_box_iou(corners, corners))


def test_nms_penalises_only_the_lower_scoring_duplicate_per_class():
    boxes = torch.tensor([[[0.3, 0.3, 0.2, 0.2], [0.31, 0.3, 0.2, 0.2], [0.4, 0.3, 0.2, 0.2]]])
    logits = torch.tensor([[[2.0, 0.0], [1.0, 3.0], [-1.0, -1.0]]])
    assert (logits - penalise_duplicates(logits, boxes)).tolist() == [[[0, PENALTY], [PENALTY, 0], [0, 0]]]


def test_slack_tips_only_the_close_calls():
    apart, inside = [0.1, 0.1, 0.1, 0.1], [0.5, 0.5, 0.4 * 0.6002, 0.4]
    boxes = torch.tensor([[[0.5, 0.5, 0.4, 0.4], inside, [0.5, 0.5, 0.4, 0.36], apart, apart]])
    logits = torch.tensor([[[3.0], [2.0], [1.0], [0.0001], [0.0]]])
    # The second only just overlaps a better box, the third clearly does, and the last two are all but tied.
    lowered = [(penalise_duplicates(logits, boxes, slack) < logits).flatten().tolist() for slack in (0, 1e-3, -1e-3)]
    assert lowered == [[0, 1, 1, 0, 1], [0, 0, 1, 0, 0], [0, 1, 1, 1, 1]]
