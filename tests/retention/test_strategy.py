from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dino_extend import DinoDataModule, DinoModule
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.retention.strategy import Distill
from dino_extend.spec import load_spec
from tests.datasets import BAT, OLD, coco, make_spec, one_box_each, write_coco
from tests.evaluation.scenes import image_set
from tests.tao_cases import tiny_checkpoint


def student_module(folder, mode):
    source = write_coco(folder, coco([BAT], one_box_each(BAT)))
    retention = {"mode": mode, "branch_depth": "decoder"} if mode == "exact" else {"mode": mode}
    spec = make_spec(tiny_checkpoint(folder / "base.pth", OLD), source, num_classes=5, retention=retention)
    return DinoModule(DinoDataModule(spec))


@pytest.mark.parametrize(("new_boxes", "weight"), [(500, 1), (100, 2), (5, 4), (0, 4)])
def test_a_rare_new_class_gets_more_weight(tmp_path, new_boxes, weight):
    checkpoint = add_classes(open_checkpoint(tiny_checkpoint(tmp_path / "base.pth", OLD[:3])), [BAT])
    supervision = SimpleNamespace(images=None, object_counts=lambda: np.array([0, 600, 400, new_boxes]))
    spec = load_spec({"train": {"retention": {"distill_weight": 0}}})
    distill = Distill(spec, checkpoint, checkpoint.metadata.classes, image_set([], 4), np.zeros(0, bool))
    options = distill.loss_options(supervision, None)
    assert options.class_weights == pytest.approx((1, 1, 1, weight))
    assert not options.iou_targets


@pytest.mark.parametrize("mode", ["distill", "exact", "off"])
def test_a_new_class_starts_with_the_mean_bias_of_the_old_ones(tmp_path, mode):
    detector = student_module(tmp_path, mode).detector
    learning, old = (detector.add_ons[0], detector.base.head) if mode == "exact" else (detector.head,) * 2
    torch.testing.assert_close(learning.class_head.bias[-1], old.class_head.bias[1:4].mean())


@pytest.mark.parametrize(("mode", "names"), [("distill", (BAT,)), ("exact", ()), ("off", ())])
def test_distill_stores_nms_for_its_new_classes(tmp_path, mode, names):
    assert student_module(tmp_path, mode).to_checkpoint().metadata.nms_classes == names


def test_in_distill_all_but_the_class_heads_keep_a_share_of_their_start(tmp_path):
    module = student_module(tmp_path, "distill")
    (averaging,) = module.own_callbacks
    weights = {name: weight for name, weight in module.detector.named_parameters() if weight.requires_grad}
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    averaging.swap_out()
    for weight in weights.values():
        torch.nn.init.zeros_(weight)
    averaging.update()
    averaging.swap_in()
    share = module.spec.train.retention.old_weight_share
    assert share > 0
    torch.testing.assert_close(
        weights, {name: (0 if "class_head." in name else share) * value for name, value in start.items()}
    )
