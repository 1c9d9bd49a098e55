import pytest

from dino_extend import load_spec
from dino_extend.models.dino.detector import Dino
from dino_extend.retention.branch import with_new_branch
from dino_extend.training.optimizer import build_optimizer
from tests.tao_cases import tiny_architecture

EXTENDING = "train.pretrained_model_path=base.pth"


def rates_of(detector, *overrides):
    spec = load_spec({"train": {"optim": {"lr": 1e-3, "lr_backbone": 1e-5}}}, overrides)
    groups = build_optimizer(detector, spec).param_groups
    return {parameter: group["lr"] for group in groups for parameter in group["params"]}


@pytest.mark.parametrize(
    ("overrides", "class_rate"), [([], 1e-3), ([EXTENDING], 1e-2), (["train.optim.lr_class_heads=0.5"], 0.5)]
)
def test_each_weight_learns_at_its_groups_rate(overrides, class_rate):
    detector = Dino(tiny_architecture(), "abc")
    detector.encoder.requires_grad_(False)
    rates = rates_of(detector, *overrides)
    assert {rates[parameter] for parameter in detector.backbone.parameters()} == {1e-5}
    assert {rates[parameter] for parameter in detector.head.decoder.parameters()} == {1e-3}
    assert rates[detector.head.class_head.weight] == class_rate
    assert not rates.keys() & set(detector.encoder.parameters())


@pytest.mark.parametrize(("overrides", "rate"), [([], 3e-3), (["train.optim.lr_branch=0.5"], 0.5)])
def test_a_branch_has_a_rate_of_its_own(overrides, rate):
    detector = with_new_branch(Dino(tiny_architecture(), "abc"), [2])
    rates = rates_of(detector, EXTENDING, "train.retention.mode=exact", *overrides)
    assert {rates[parameter] for parameter in detector.branches[0].decoder.parameters()} == {rate}
