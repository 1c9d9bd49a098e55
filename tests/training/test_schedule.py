import pytest

from dino_extend import load_spec
from dino_extend.training.optimizer import lr_factor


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
def test_rates_drop_between_epochs(optim, by_epoch):
    assert factors(10, **optim) == pytest.approx([value for value in by_epoch for _ in range(2)])


def test_warm_up_is_linear():
    assert factors(5, warmup_steps=3) == [0.25, 0.5, 0.75, 1, 1]


def test_the_cosine_falls_from_the_end_of_the_warm_up():
    assert factors(6, lr_scheduler="Cosine", warmup_steps=3) == pytest.approx([0.25, 0.5, 0.75, 1, 0.75, 0.25])
