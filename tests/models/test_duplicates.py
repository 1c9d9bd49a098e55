import torch

from dino_extend.core.boxes import PENALTY, soft_nms


def test_only_the_weaker_query_on_one_box_is_lowered_class_by_class():
    boxes = torch.tensor([[[0.3, 0.3, 0.2, 0.2], [0.31, 0.3, 0.2, 0.2], [0.4, 0.3, 0.2, 0.2]]])
    logits = torch.tensor([[[2.0, 0.0], [1.0, 3.0], [-1.0, -1.0]]])
    assert (logits - soft_nms(logits, boxes)).tolist() == [[[0, PENALTY], [PENALTY, 0], [0, 0]]]
