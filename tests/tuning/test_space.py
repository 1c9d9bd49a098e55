import pytest

from dino_extend import DinoExtendError, load_spec

optuna = pytest.importorskip("optuna")

from dino_extend.tuning.settings import with_values  # noqa: E402
from dino_extend.tuning.space import Space  # noqa: E402

OPTIM = "train.optim."
FLIP = {"_target_": "torchvision.transforms.v2.RandomHorizontalFlip", "p": 0.5}


def space_of(entries, *overrides):
    spec = {"train": {"pretrained_model_path": "old.pth"}, "dataset": {"augmentation": {"transforms": [FLIP]}}}
    return Space(load_spec(spec | {"tune": {"space": entries}}, overrides))


def draws(space, count=30):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.values(space.sample(study.ask())) for _ in range(count)]


def test_a_key_is_sampled_only_where_it_applies_whatever_the_order():
    entries = {
        "train.retention.old_weight_share": {"low": 0, "high": 0.5},
        f"{OPTIM}momentum": {"low": 0.5, "high": 0.99},
        f"{OPTIM}lr_steps": [[2], [2, 4]],
        f"{OPTIM}optimizer": ["adamw", "sgd"],
        f"{OPTIM}lr_scheduler": ["MultiStep", "cosine"],
        "train.ema.enabled": ["true", "no"],
    }
    drawn = draws(space_of(entries))
    for key, deciding, needed in [
        (f"{OPTIM}momentum", f"{OPTIM}optimizer", "SGD"),
        (f"{OPTIM}lr_steps", f"{OPTIM}lr_scheduler", "MultiStep"),
        ("train.retention.old_weight_share", "train.ema.enabled", True),
    ]:
        assert {(key in values, values[deciding] == needed) for values in drawn} == {(True, True), (False, False)}


def test_a_fixed_optimizer_decides_too(capsys):
    entries = {f"{OPTIM}momentum": [0.8, 0.9], f"{OPTIM}lr": [0.1, 0.2]}
    assert list(space_of(entries).dimensions) == [f"{OPTIM}lr"]
    assert (
        "momentum is never sampled, since it applies only when train.optim.optimizer is SGD" in capsys.readouterr().err
    )
    assert all(f"{OPTIM}momentum" in values for values in draws(space_of(entries, f"{OPTIM}optimizer=SGD")))


def test_every_kind_of_key_reaches_the_spec():
    space = space_of(
        {
            "dataset.batch_size": {"low": 2, "high": 6, "step": 2},
            "model.cls_loss_coef": {"low": 0.1, "high": 0.3, "step": 0.1},
            "dataset.augmentation.transforms.0.p": {"low": 0.6, "high": 0.9},
            "dataset.augmentation.scales": [[64], [64, 96]],
            "train.retention.thresholds.St. Bernard": [0.4],
            f"{OPTIM}warmup_steps": [None, 5],
        }
    )
    drawn = draws(space)
    assert {values["dataset.batch_size"] for values in drawn} == {2, 4, 6}
    assert {values["model.cls_loss_coef"] for values in drawn} == {0.1, 0.2, 0.3}
    assert {values[f"{OPTIM}warmup_steps"] for values in drawn} == {None, 5}
    spec = with_values(space.spec, drawn[0])
    assert spec.dataset.augmentation.transforms[0].arguments == {"p": drawn[0]["dataset.augmentation.transforms.0.p"]}
    assert spec.dataset.augmentation.scales == drawn[0]["dataset.augmentation.scales"]
    assert spec.train.retention.thresholds == {"St. Bernard": 0.4}


def test_a_choice_of_transforms_keeps_its_numbers_and_the_specs_folder(tmp_path):
    choices = "[[], [{_target_: 'mine.py:make', p: 0.5, name: '7'}]]"
    (tmp_path / "spec.yaml").write_text(f"tune:\n  space:\n    dataset.augmentation.transforms: {choices}")
    space = Space(load_spec(tmp_path / "spec.yaml"))
    chosen = next(values for values in draws(space) if values["dataset.augmentation.transforms"])
    (entry,) = with_values(space.spec, chosen).dataset.augmentation.transforms
    assert (entry.target, entry.arguments) == (f"{tmp_path}/mine.py:make", {"p": 0.5, "name": "7"})


def test_spellings_of_one_space_are_the_same():
    dotted = space_of({f"{OPTIM}lr": {"low": 1e-5, "high": 1e-3}, f"{OPTIM}optimizer": ["AdamW", "SGD"]})
    nested = space_of(
        {"train": {"optim": {"lr": {"low": "0.00001", "high": "1"}}}, f"{OPTIM}weight_decay": [0]},
        *(f"tune.space.{OPTIM}{change}" for change in ("lr.high=1e-3", "optimizer=adamw,sgd", "weight_decay=null")),
    )
    assert nested.describe() == dotted.describe() == Space(load_spec(nested.spec)).describe()


def in_mode(mode):
    return [f"train.retention.mode={mode}"]


@pytest.mark.parametrize(("mode", "count"), [("distill", 5), ("exact", 3), ("off", 4)])
def test_the_default_space_holds_the_specs_own_values(mode, count, capsys):
    space = space_of({}, *in_mode(mode), f"{OPTIM}lr=0.01")
    own = space.own_point()
    assert len(own) == len(space.dimensions) == count and own[f"{OPTIM}lr"] == 0.01
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "searched"),
    [("distill", {"lr", "lr_backbone", "lr_class_heads"}), ("exact", {"lr_branch", "lr_class_heads"})],
)
def test_the_default_space_searches_the_learning_rates_that_do_not_follow_lr(mode, searched):
    space = space_of({}, *in_mode(mode), f"{OPTIM}lr_branch=0.1", f"{OPTIM}lr_class_heads=0.1")
    assert {key.removeprefix(OPTIM) for key in space.dimensions if ".lr" in key} == searched | {"lr_scheduler"}


def test_a_bound_may_rely_on_another_searched_key():
    crop = "dataset.augmentation.train_random_crop_"
    assert len(space_of({f"{crop}min": [384, 700], f"{crop}max": [600, 800]}).dimensions) == 2


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({f"{OPTIM}weigth_decay": [0]}, "is not a key. Did you mean train.optim.weight_decay"),
        ({"train.optim": [1]}, "is a section"),
        ({"train.pretrained_model_path": ["a.pth"]}, "cannot be searched: only keys"),
        ({"model.enc_layers": [3, 6]}, "fixed by the starting model's tensors"),
        ({"evaluate.conf_threshold": [0.1]}, "cannot be searched: only keys"),
        ({f"{OPTIM}lr": {"min": 1, "max": 2}}, "The range of train.optim.lr takes low, high"),
        ({f"{OPTIM}lr": {"low": 1}}, "train.optim.lr needs high"),
        ({f"{OPTIM}lr": {"low": 2, "high": 1}}, r"low \(2\) must be below high"),
        ({f"{OPTIM}lr": {"low": 0, "high": 1, "log": True}}, "above 0 on a log scale"),
        ({f"{OPTIM}lr": {"low": "0,1", "high": 1}}, "cannot have low: 0,1"),
        ({f"{OPTIM}lr": []}, "has no choices"),
        ({f"{OPTIM}lr": {"low": -1, "high": 1}}, "lr cannot be -1.0: should be greater than or equal to 0"),
        ({f"{OPTIM}optimizer": ["SGD", "Lion"]}, "optimizer cannot be Lion"),
        ({"model.use_dn": {"low": 0, "high": 1}}, "should be true or false"),
        ({"dataset.batch_size": {"low": 1.5, "high": 4}}, "takes whole numbers"),
        ({"dataset.augmentation.transforms.1.p": [0.1]}, "is not in the spec"),
        ({"dataset.augmentation.transforms.0.p": [0.1], "dataset.augmentation.transforms": [[]]}, "searched too"),
        ({f"{OPTIM}momentum": [0.5]}, "no key that takes effect"),
    ],
)
def test_a_bad_entry_is_explained(entries, message):
    with pytest.raises(DinoExtendError, match=message):
        space_of(entries)
