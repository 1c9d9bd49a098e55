import numpy as np
import pytest
import torch

from dino_extend import DinoDataModule, DinoModule
from dino_extend.models.dino.loss import Objective
from dino_extend.spec import Spec
from tests.datasets import BAT, OLD, coco, make_spec, one_box_each, write_coco
from tests.tao_cases import tiny_checkpoint


@pytest.mark.parametrize(("new_boxes", "class_weights"), [(500, 1), (100, 2), (5, 4), (0, 4)])
def test_a_rare_new_class_counts_for_more(new_boxes, class_weights):
    loss = Objective.of(Spec()).for_distilling(np.array([0, 600, 400, new_boxes]), [3]).loss
    assert loss.class_weights == pytest.approx((1, 1, 1, class_weights))
    assert loss.iou_targets == (True, True, True, False)


@pytest.mark.parametrize("mode", ["distill", "exact", "off"])
def test_training_starts_a_new_row_level_with_the_old_ones(tmp_path, mode):
    source = write_coco(tmp_path, coco([BAT], one_box_each(BAT)))
    spec = make_spec(tiny_checkpoint(tmp_path / "base.pth", OLD), source, num_classes=5, retention={"mode": mode})
    detector = DinoModule(DinoDataModule(spec)).detector
    learning = detector.branches[0] if mode == "exact" else detector.head
    torch.testing.assert_close(learning.class_head.bias[-1], detector.head.class_head.bias[1:4].mean())
