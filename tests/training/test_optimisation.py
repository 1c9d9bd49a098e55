import pytest

from dino_extend.model import Detector
from dino_extend.spec.train import OptimSpec
from dino_extend.training.optimisation import build_optimiser, rate_factor
from tests.tao_cases import tiny_architecture


@pytest.mark.parametrize("boost", [False, True])
def test_each_weight_learns_at_its_groups_rate(boost):
    detector = Detector(tiny_architecture(), "abc")
    detector.encoder.requires_grad_(False)
    optimiser = build_optimiser(detector, OptimSpec(lr=1e-3, lr_backbone=1e-5), boost=boost, fused=True)
    rates = {parameter: group["lr"] for group in optimiser.param_groups for parameter in group["params"]}
    assert {rates[parameter] for parameter in detector.backbone.parameters()} == {1e-5}
    assert {rates[parameter] for parameter in detector.head.decoder.parameters()} == {1e-3}
    assert rates[detector.head.class_head.weight] == (1e-2 if boost else 1e-3)
    assert not rates.keys() & set(detector.encoder.parameters())


@pytest.mark.parametrize(
    ("spec", "by_epoch"),
    [
        (OptimSpec(lr_steps=[3, 1]), [1, 0.1, 0.1, 0.01, 0.01]),
        (OptimSpec(lr_scheduler="StepLR", lr_step_size=2, lr_decay=0.5), [1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_rates_drop_between_epochs(spec, by_epoch):
    factor = rate_factor(spec, steps_per_epoch=2, warmup_steps=0)
    assert [factor(step) for step in range(10)] == pytest.approx([value for value in by_epoch for _ in range(2)])


def test_warm_up_is_linear():
    assert list(map(rate_factor(OptimSpec(), 100, warmup_steps=3), range(5))) == [0.25, 0.5, 0.75, 1, 1]
