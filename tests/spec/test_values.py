"""Keys that apply only under some optimizer, schedule or mode, and the values that others imply."""

import pytest

from dino_extend.spec import load_spec
from dino_extend.spec.keys import FIELDS
from dino_extend.spec.values import CONDITIONS, applies, value_of

EXACT = "train.retention={mode: exact, branch_depth: "
START = {"train": {"pretrained_model_path": "model.pth"}}


def test_every_condition_names_real_keys_and_choices():
    for key, conditions in CONDITIONS.items():
        assert key in FIELDS
        for condition in conditions:
            for choice in condition.choices:
                assert condition.holds(load_spec({}, [f"{condition.key}={choice}"]))


@pytest.mark.parametrize(
    ("setting", "idle_under", "used_under"),
    [
        ("train.optim.momentum=0.9", "train.optim.optimizer=AdamW", "train.optim.optimizer=sgd"),
        ("train.optim.lr_steps=[3]", "train.optim.lr_scheduler=StepLR", "train.optim.lr_scheduler=MultiStep"),
        ("train.optim.lr_step_size=3", "train.optim.lr_scheduler=null", "train.optim.lr_scheduler=StepLR"),
        ("train.optim.lr_decay=0.5", "train.optim.lr_scheduler=cosine", "train.optim.lr_scheduler=StepLR"),
        ("train.optim.lr_branch=1e-3", "train.retention.mode=distill", "train.retention.mode=exact"),
        ("train.optim.lr_backbone=1e-3", f"{EXACT}decoder}}", "train.retention.mode=off"),
        ("train.optim.lr_backbone=1e-3", f"{EXACT}encoder}}", f"{EXACT}backbone}}"),
        ("train.ema.decay=0.9", "train.retention.mode=off", "train.retention.mode=exact"),
        ("train.retention.old_weight_share=0.2", "train.ema.enabled=false", "train.ema.enabled=null"),
        ("train.retention.confirm_labels=true", "train.pretrained_model_path=null", "train.retention.mode=distill"),
        ("train.retention.confirm_labels=true", "train.retention.mode=exact", "train.retention.mode=distill"),
        ("train.early_stopping.min_delta=0.1", "train.num_epochs=3", "train.early_stopping.patience=2"),
        ("dataset.augmentation.scales=[64]", "dataset.augmentation.built_in=false", "train.num_epochs=3"),
    ],
)
def test_a_key_that_does_not_apply_gets_one_notice(setting, idle_under, used_under, capsys):
    key = setting.partition("=")[0]
    assert applies(load_spec(START, [setting, used_under], task="train"), key)
    load_spec(START, [idle_under], task="train")
    load_spec(START, [setting, idle_under], task="evaluate")
    assert capsys.readouterr().err == ""

    assert not applies(load_spec(load_spec(START, [setting, idle_under]), task="train"), key)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Note: {key} has no effect: it applies only when ")


def test_a_mapping_of_dotted_keys_falls_back_on_the_defaults():
    assert applies({"train.optim.optimizer": "SGD"}, "train.optim.momentum")
    assert not applies({}, "train.optim.momentum")
    assert not applies({"train.retention.mode": "off"}, "train.retention.thresholds.Person")
    assert applies({}, "train.optim.weight_decay")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (10, 10, True)),
        (["train.retention.mode=off"], (1, 0, False)),
        (["train.pretrained_model_path=null"], (1, 0, False)),
        (["train.optim.lr_class_heads=0", "train.optim.warmup_steps=0", "train.ema.enabled=false"], (0, 0, False)),
    ],
)
def test_unset_keys_follow_from_whether_old_classes_are_kept(overrides, expected):
    spec = load_spec(START, ["train.optim.lr=1", *overrides])
    keys = ("train.optim.lr_class_heads", "train.optim.warmup_steps", "train.ema.enabled")
    assert tuple(value_of(spec, key) for key in keys) == expected
