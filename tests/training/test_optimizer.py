import pytest

from dino_extend import load_spec
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.models.dino.detector import Dino
from dino_extend.toy import DETECTOR
from dino_extend.training.optimizer import build_optimizer, lr_factor
from tests.add_ons import with_add_on
from tests.tao_cases import tiny_architecture

EXTENDING = "train.pretrained_model_path=base.pth"


def lrs_of(detector, *overrides):
    spec = load_spec({"train": {"optim": {"lr": 1e-3, "lr_backbone": 1e-5}}}, overrides)
    groups = build_optimizer(detector, spec).param_groups
    return {parameter: group["lr"] for group in groups for parameter in group["params"]}


@pytest.mark.parametrize(
    ("overrides", "class_lr"), [([], 1e-3), ([EXTENDING], 1e-2), (["train.optim.lr_class_heads=0.5"], 0.5)]
)
def test_each_weight_learns_at_its_groups_learning_rate(overrides, class_lr):
    detector = Dino(tiny_architecture(), "abc")
    detector.encoder.requires_grad_(False)
    lrs = lrs_of(detector, *overrides)
    assert {lrs[parameter] for parameter in detector.backbone.parameters()} == {1e-5}
    assert {lrs[parameter] for parameter in detector.head.decoder.parameters()} == {1e-3}
    assert lrs[detector.head.class_head.weight] == class_lr
    assert not lrs.keys() & set(detector.encoder.parameters())


@pytest.mark.parametrize(("overrides", "lr"), [([], 3e-3), (["train.optim.lr_branch=0.5"], 0.5)])
def test_an_add_on_has_a_learning_rate_of_its_own(overrides, lr):
    detector = build_detector(with_add_on(open_checkpoint(DETECTOR), "new", depth="backbone"))
    lrs, (add_on,) = lrs_of(detector, EXTENDING, "train.retention.mode=exact", *overrides), detector.add_ons
    assert {lrs[parameter] for parameter in add_on.decoder.parameters()} == {lr}
    assert {lrs[parameter] for parameter in add_on.backbone.parameters()} == {1e-5}
    assert lrs[add_on.class_head.weight] == 1e-2


def factors(steps, **optim):
    factor = lr_factor(load_spec({"train": {"optim": optim}}), steps_per_epoch=2, steps=steps)
    return [factor(step) for step in range(steps)]


@pytest.mark.parametrize(
    ("optim", "by_epoch"),
    [
        ({"lr_steps": [3, 1]}, [1, 0.1, 0.1, 0.01, 0.01]),
        ({"lr_scheduler": "StepLR", "lr_step_size": 2, "lr_decay": 0.5}, [1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_learning_rates_drop_between_epochs(optim, by_epoch):
    assert factors(10, **optim) == pytest.approx([value for value in by_epoch for _ in range(2)])


def test_warm_up_is_linear():
    assert factors(5, warmup_steps=3) == [0.25, 0.5, 0.75, 1, 1]


def test_the_cosine_falls_from_the_end_of_the_warm_up():
    assert factors(6, lr_scheduler="Cosine", warmup_steps=3) == pytest.approx([0.25, 0.5, 0.75, 1, 0.75, 0.25])
