import pytest
import torch
from torchvision.ops import box_convert

from dino_extend.models.dino.decoder import Denoising

BOX = [0.5, 0.5, 0.2, 0.1]


def noisy(denoising, max_boxes):
    torch.manual_seed(0)
    labels = torch.ones(1, max_boxes, dtype=torch.long)
    return denoising.queries(labels, torch.tensor(BOX).expand(1, max_boxes, 4), labels.bool(), num_classes=1000)


@pytest.mark.parametrize(
    ("denoising", "max_boxes", "groups"),
    [(Denoising(100), 3, 33), (Denoising(100), 150, 1), (Denoising(4), 3, 8), (Denoising(100, max_groups=5), 3, 5)],
)
def test_number_of_groups(denoising, max_boxes, groups):
    assert noisy(denoising, max_boxes).boxes.shape == (1, 2 * groups * max_boxes, 4)


def test_nothing_to_denoise():
    assert noisy(Denoising(), 0) is None
    assert noisy(Denoising(0), 2) is None


def test_positives_move_less_than_half_a_box_and_negatives_more():
    queries = noisy(Denoising(2000), 1)
    corners, original = (box_convert(boxes, "cxcywh", "xyxy") for boxes in (queries.boxes[0], torch.tensor(BOX)))
    moved = ((corners - original) / torch.tensor(BOX[2:]).tile(2)).abs()
    assert moved[0::2].aminmax() == pytest.approx((0, 0.5), abs=0.01)
    assert moved[1::2].aminmax() == pytest.approx((0.5, 1), abs=0.01)
    assert (queries.labels != 1).float().mean() == pytest.approx(0.25, abs=0.03)


def test_a_group_is_seen_only_by_itself():
    visible = noisy(Denoising(1), 1).visibility(num_queries=3).int().tolist()
    assert visible == [[1, 1, 0, 0, 1, 1, 1]] * 2 + [[0, 0, 1, 1, 1, 1, 1]] * 2 + [[0, 0, 0, 0, 1, 1, 1]] * 3
