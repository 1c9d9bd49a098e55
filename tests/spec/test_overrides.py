"""Overrides, references and paths."""

from functools import reduce

import pytest

from dino_extend import DinoExtendError
from dino_extend.spec import load_spec

SPEC = """\
results_dir: out
dataset:
  train_data_sources:
    - {image_dir: a, json_file: a.json}
    - {image_dir: b, json_file: b.json}
  val_data_sources:
    - {image_dir: v, json_file: v.json}
  test_data_sources: {image_dir: t, json_file: t.json}
train:
  num_epochs: 3
  optim: {lr_steps: [1, 2]}
evaluate:
  checkpoint: ${results_dir}/train/last.pth
"""


def value_at(spec, key):
    return reduce(lambda node, step: node[int(step)] if step.isdigit() else getattr(node, step), key.split("."), spec)


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("train.optim.lr=1e-3", "train.optim.lr", 0.001),
        ("+train.seed=7", "train.seed", 7),
        ("++train.num_epochs=5", "train.num_epochs", 5),
        ("train.num_epochs=null", "train.num_epochs", 10),
        ("train.optim.lr_steps=[4,5]", "train.optim.lr_steps", [4, 5]),
        ("train.optim.lr_steps=[]", "train.optim.lr_steps", []),
        ("train.optim.lr_steps[1]=9", "train.optim.lr_steps", [1, 9]),
        ("train.optim.lr_steps=[${train.num_epochs},${train.seed}]", "train.optim.lr_steps", [3, 1234]),
        ("train.optim={lr:0.5}", "train.optim.lr_steps", [1, 2]),
        ("train.gpu_ids=0,1", "train.gpu_ids", [0, 1]),
        ("train.freeze=['backbone', \"encoder\"]", "train.freeze", ["backbone", "encoder"]),
        ("train.precision='FP16'", "train.precision", "fp16"),
        ("model.use_dn=False", "model.use_dn", False),
        ("model.classes=BG,Baseball bat", "model.classes", "BG,Baseball bat"),
        (
            "dataset.class_aliases={Man:Person,Old man:Person}",
            "dataset.class_aliases",
            {"Man": "Person", "Old man": "Person"},
        ),
        ("dataset.class_aliases.St. Bernard=Dog", "dataset.class_aliases", {"St. Bernard": "Dog"}),
        ("dataset.class_aliases={a:b,c:d}", "dataset.class_aliases", {"a": "b", "c": "d"}),
        ("inference.color_map.7=#ff0000", "inference.color_map", {"7": "#ff0000"}),
    ],
)
def test_values(write, override, key, expected):
    assert value_at(load_spec(write(SPEC), [override]), key) == expected


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("dataset.train_data_sources.1.json_file=x", "dataset.train_data_sources.1.json_file", "work/x"),
        ("dataset.train_data_sources[1].json_file=x", "dataset.train_data_sources.1.image_dir", "specs/b"),
        ("dataset.train_data_sources.2.image_dir=x", "dataset.train_data_sources.2.image_dir", "work/x"),
        (
            "dataset.train_data_sources=[{image_dir:x/y,json_file:z}]",
            "dataset.train_data_sources.0.image_dir",
            "work/x/y",
        ),
        ("dataset.val_data_sources.json_file=x", "dataset.val_data_sources.0.json_file", "work/x"),
        ("dataset.test_data_sources.json_file=x", "dataset.test_data_sources.0.json_file", "work/x"),
        ("dataset.test_data_sources.0.json_file=x", "dataset.test_data_sources.0.json_file", "work/x"),
        ("dataset.infer_data_sources.image_dir=a,b=c", "dataset.infer_data_sources.image_dir.0", "work/a,b=c"),
        ("train.retention.replay_sources.0.image_dir=x", "train.retention.replay_sources.0.image_dir", "work/x"),
        ("model.classes=names.txt", "model.classes", "work/names.txt"),
        ("results_dir=../x", "results_dir", "x"),
        ("results_dir=~/x", "results_dir", "home/x"),
        ("results_dir=${oc.env:HOME}/x", "results_dir", "home/x"),
        ("results_dir=x", "evaluate.checkpoint", "work/x/train/last.pth"),
        ("results_dir=''", "evaluate.checkpoint", "work/results/train/last.pth"),
        ("train.results_dir=${results_dir}/x", "train.results_dir", "specs/out/x"),
    ],
)
def test_a_path_starts_from_where_it_was_written(write, tmp_path, monkeypatch, override, key, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert value_at(load_spec(write(SPEC), [override]), key) == tmp_path / expected


def test_classes_are_a_file_only_if_they_name_one(write, tmp_path):
    (tmp_path / "specs" / "names").touch()
    assert load_spec(write("model: {classes: names}")).model.classes == tmp_path / "specs" / "names"
    assert load_spec(write("model: {classes: peoplenet}")).model.classes == "peoplenet"
    assert load_spec(write("model: {classes: [names, a.txt]}")).model.classes == ["names", "a.txt"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.num_epochs", "is not an override"),
        ("train..seed=1", "is not an override"),
        ("train.epochs=1", "Did you mean train.num_epochs"),
        ("train.optim.lr_steps=[1,", "cannot read"),
        ("dataset.train_data_sources.5.json_file=x", "has no entry 5"),
        ("dataset.train_data_sources.json_file=x", "Say which one"),
        ("train.seed=${nothing}", "train.seed: cannot resolve"),
        ("train.seed=${train.seed}", "train.seed: cannot resolve"),
        ("train.seed=${oops", r"train\.seed.*(broken reference|cannot resolve)"),
    ],
)
def test_refusals(write, override, message):
    with pytest.raises(DinoExtendError, match=message):
        load_spec(write(SPEC), [override], task="train")


def test_the_source_is_left_unchanged():
    mapping = {"train": {"seed": 1}}
    spec = load_spec(mapping, ["train.seed=2"])
    assert load_spec(spec, ["train.seed=3"]).train.seed == 3
    assert (mapping["train"]["seed"], spec.train.seed) == (1, 2)


def test_a_backbones_file_starts_from_where_it_was_written(write, tmp_path):
    model = load_spec(write("model: {backbone: net.h5}"), ["model.old_backbone=mine.py:make"]).model
    assert (model.backbone, model.old_backbone) == (f"{tmp_path}/specs/net.h5", f"{tmp_path}/work/mine.py:make")
