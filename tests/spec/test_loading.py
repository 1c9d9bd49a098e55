"""Unknown, unfilled and unused keys."""

import subprocess
import sys
from pathlib import Path

import pytest

from dino_extend import DinoExtendError
from dino_extend.spec import load_spec

CONFIGS = Path(__file__).parents[2] / "configs"


def test_every_tao_spec_parses_and_loads_back(shared, write):
    paths = sorted((shared / "tao" / "specs").rglob("*.yaml"))
    assert len(paths) > 30
    for path in paths:
        spec = load_spec(path)
        assert load_spec(write(spec.to_yaml())) == spec, path


def test_taos_template_holds_our_defaults(shared):
    template = load_spec(shared / "tao/specs/skill-bank/spec_template_train.yaml", task="train")
    ours = load_spec({})
    different = {"activation_checkpoint", "precision"}
    assert template.train.model_dump(exclude=different) == ours.train.model_dump(exclude=different)
    assert ours.model.model_dump(exclude_none=True).items() <= template.model.model_dump().items()
    assert template.dataset.augmentation.model_dump() == ours.dataset.augmentation.model_dump() | {
        "fixed_random_crop": 1024
    }
    assert template.dataset.train_data_sources == template.dataset.infer_data_sources.image_dir == []


def test_the_motivating_spec_hears_only_that_adamw_has_no_momentum(shared, capsys):
    spec = load_spec(shared / "tao/specs/add_baseball_bat.yaml", task="train")
    assert (spec.dataset.num_classes, spec.train.optim.lr_backbone) == (5, 2e-5)
    assert capsys.readouterr().err == (
        "Note: train.optim.momentum has no effect: it applies only when train.optim.optimizer is SGD.\n"
    )


@pytest.mark.parametrize("task", ["train", "evaluate", "inference"])
def test_the_peoplenet_config(task, capsys):
    spec = load_spec(CONFIGS / "peoplenet_baseball_bat.yaml", task=task)
    assert spec.inference.checkpoint == spec.evaluate.checkpoint == spec.task_dir("train") / "dino_model_final.pth"
    assert spec.dataset.test_data_sources == spec.dataset.val_data_sources != []
    assert capsys.readouterr().err == ""


def test_the_backbone_config_is_filled_by_the_command_in_its_header():
    path = CONFIGS / "from_backbone.yaml"
    with pytest.raises(DinoExtendError, match="5 problems"):
        load_spec(path, task="train")
    spec = load_spec(path, [word for word in path.read_text().split() if "=" in word], task="train")
    assert spec.model.pretrained_backbone_path == Path.cwd() / "fan_small.pth"
    assert spec.dataset.test_data_sources[0].json_file == Path.cwd() / "val.json"


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("trian", "train"),
        ("Train", "train"),
        ("train.optim.lr_bakbone", "train.optim.lr_backbone"),
        ("train.lr", "train.optim.lr"),
        ("train.batch_size", "dataset.batch_size"),
        ("model.num_classes", "dataset.num_classes"),
        ("num_epochs", "train.num_epochs"),
        ("model.pe_temperatureh", "model.pe_temperatureH"),
        ("dataset.val_data_sources.0.json", "dataset.val_data_sources.json_file"),
        ("export.onnx_fle", "export.onnx_file"),
    ],
)
def test_an_unknown_key_gets_the_nearest(key, nearest):
    with pytest.raises(DinoExtendError) as refusal:
        load_spec({}, [f"{key}=1"])
    assert f"{key} is not a key. Did you mean {nearest}?" in str(refusal.value)


def test_all_problems_come_at_once(write):
    text = """\
results_dir: ???
model: {pre_norm: true, num_querys: 3}
train: {seed: 1, seed: 2, num_epochs: 0, optim: {optimizer: Adam, lr: nan}}
dataset: {train_data_sources: [{json_file: a.json}], augmentation: {train_random_crop_max: 300}}
evaluate: {input_width: 64}
"""
    with pytest.raises(DinoExtendError) as refusal:
        load_spec(write(text), ["oops"], task="train")
    expected = [
        "has 11 problems",
        "results_dir: still ???",
        "model.pre_norm: true selects a variant",
        "train.num_epochs: should be greater than 0, but is '0'",
        "train.optim.optimizer: should be 'AdamW' or 'SGD', but is 'Adam'",
        "train.optim.lr: should be a finite number",
        "dataset.train_data_sources.0.image_dir: needs a value",
        "train_random_crop_min (384) must not be above train_random_crop_max (300)",
        "evaluate: set both input_width and input_height",
    ]
    assert [text for text in expected if text not in str(refusal.value)] == []


@pytest.mark.parametrize(
    "setting",
    [
        "pre_norm=true",
        "two_stage_type=no",
        "dilation=True",
        "decoder_sa_type=ca_label",
        "embed_init_tgt=false",
        "fix_refpoints_hw=-2",
    ],
)
def test_a_variant_that_we_lack_is_one_error(setting):
    with pytest.raises(
        DinoExtendError, match=f"has a problem:\n  - model.{setting.replace('=', ': ')} selects a variant"
    ):
        load_spec({}, [f"model.{setting}"])


UNFILLED = """\
encryption_key: ???
dataset:
  test_data_sources: {image_dir: '???', json_file: a.json}
evaluate: {checkpoint: '???'}
inference:
  checkpoint: ${evaluate.checkpoint}
export: {onnx_file: '???'}
"""


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("evaluate", ["evaluate.checkpoint=a", "dataset.test_data_sources.image_dir=b"], "evaluate.checkpoint: still"),
        ("compare", ["dataset.test_data_sources.image_dir=b"], "a problem:\n.*test_data_sources.image_dir: still"),
        ("validate", ["dataset.train_data_sources.0.image_dir=b"], "test_data_sources.image_dir: still"),
        ("inference", ["inference.checkpoint=a"], "inference.checkpoint: .*refers to a key that is still"),
    ],
)
def test_a_missing_value_stops_only_the_tasks_that_read_it(write, task, overrides, message):
    path = write(UNFILLED)
    for source in (path, load_spec(path, task="train")):
        with pytest.raises(DinoExtendError, match=message):
            load_spec(source, task=task)
        assert load_spec(source, overrides, task=task).path == path


def test_a_missing_value_is_no_problem_where_another_key_replaces_it():
    source = {"results_dir": "???", "model": {"pretrained_backbone_path": "???"}}
    spec = load_spec(source, ["train.results_dir=/out", "train.pretrained_model_path=a.pth"], task="train")
    assert spec.task_dir("train") == Path("/out")


def test_keys_with_no_effect_are_named_once_and_only_for_the_task(capsys):
    source = {
        "wandb": {"enable": True, "project": "a"},
        "dataset": {"augmentation": {"fixed_padding": True}},
        "train": {"optim": {"layer_decay_rate": 0.5}},
        "evaluate": {"trt_engine": "a.engine"},
        "export": {"opset_version": 17},
    }
    load_spec(load_spec(source, task="train"), task="train")
    assert capsys.readouterr().err == (
        "Note: These TAO keys have no effect here: "
        "wandb, dataset.augmentation.fixed_padding, train.optim.layer_decay_rate.\n"
    )


def test_loading_a_spec_does_not_import_torch():
    code = "import sys, dino_extend; dino_extend.load_spec({}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=CONFIGS.parent).returncode == 0


def test_an_encoder_may_be_a_hub_id_or_a_folder(tmp_path):
    (tmp_path / "mine/owl").mkdir(parents=True)
    (path := tmp_path / "train.yaml").write_text(
        "train: {retention: {add_on: accurate, encoders: {detector: mine/owl}}}"
    )
    encoders = load_spec(path, ["train.retention.encoders.backbone=facebook/dinov2-base"]).train.retention.encoders
    assert (encoders.detector, encoders.backbone) == (tmp_path / "mine/owl", Path("facebook/dinov2-base"))
