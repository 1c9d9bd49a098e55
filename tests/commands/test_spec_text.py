import json
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from dino_extend import DinoExtendError, load_spec, spec_text
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.spec.keys import FIELDS, SECTIONS, can_hold
from dino_extend.spec.values import CONDITIONS, applies, is_set, value_of

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(spec_text(schema=True))
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "spec.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "spec.yaml"

    return save


def test_the_starting_spec_loads_once_its_paths_are_filled_in(saved, editor, capsys):
    text = spec_text()
    with pytest.raises(DinoExtendError, match="5 problems"):
        load_spec(saved(text), task="train")
    uncommented = (
        text.replace("# model:\n#", "model:\n").replace("  # num_", "  num_").replace("  # class_", "  class_")
    )
    for version in (text, uncommented):
        spec = load_spec(saved(version.replace("???", "here")), task="train")
        assert spec.export.checkpoint == spec.task_dir("train") / "dino_model_latest.pth"
        editor.validate(yaml.safe_load(version))
    assert (spec.model.classes, spec.dataset.num_classes) == ("peoplenet", 5)
    assert capsys.readouterr().err == ""


def test_the_schema_accepts_our_specs_and_their_resolved_values(editor):
    for path in CONFIGS:
        editor.validate(yaml.safe_load(path.read_bytes()))
        editor.validate(yaml.safe_load(spec_text(path)))


def test_the_schema_accepts_nvidias_specs(editor, shared):
    paths = list((shared / "tao" / "specs").rglob("*.yaml"))
    assert len(paths) > 30
    assert [path.name for path in paths if not editor.is_valid(yaml.safe_load(path.read_bytes()))] == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("train: {optim: {lr: 2e-4, lr_steps: 8, lr_scheduler: cosine}}", True),
        ("train: {retention: {mode: off}, gpu_ids: '0,1', is_dry_run: 'yes', precision: FP16}", True),
        ("train: {seed: '${train.num_epochs}', results_dir: '', optim: null, pretrained_model_path: '???'}", True),
        ("train: {loggers: {_target_: a.b, anything: [1]}}", True),
        ("dataset: {val_data_sources: {image_dir: a}, test_data_sources: '${dataset.val_data_sources}'}", True),
        ("dataset: {batch_size: -1, ignore_classes: [no, 007], class_aliases: {a: 1}}", True),
        ("tune: {space: {train: {optim: {lr: {low: 1, high: 2}}}}}", True),
        ("{wandb: {enable: true}, model: {pre_norm: false, classes: peoplenet}}", True),
        ("trian: {}", False),
        ("train: {optim: {lr_bakbone: 1}}", False),
        ("dataset: {val_data_sources: [{image_dir: a, json: b}]}", False),
        ("dataset: {val_data_sources: {image_dir: a, json: b}}", False),
        ("train: {optim: {optimizer: Adam}}", False),
        ("train: {num_epochs: 0}", False),
        ("train: {num_epochs: many}", False),
        ("train: {callbacks: [{target: a.b}]}", False),
        ("model: {two_stage_type: none}", False),
    ],
)
def test_the_schema_agrees_with_load_spec(editor, saved, text, is_valid):
    assert editor.is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        load_spec(saved(text))
    else:
        with pytest.raises(DinoExtendError):
            load_spec(saved(text))


def test_the_schema_is_not_of_one_spec():
    with pytest.raises(DinoExtendError, match="same for every spec"):
        spec_text(CONFIGS[0], schema=True)


def behaviour(spec):
    """Every value in effect, and all that depends on whether a key is set."""
    plain = [
        key
        for key in FIELDS.keys() - SECTIONS
        if not can_hold(key.rpartition(".")[0], list) and not key.endswith("results_dir") and applies(spec, key)
    ]
    stored = Preprocessing(mean=(0.5, 0.5, 0.5), std=(1, 1, 1), short_side=240, max_side=400, stretch_to=(3, 4))
    return (
        {key: value_of(spec, key) for key in plain},
        [spec.task_dir(task) for task in ("train", "evaluate", "compare", "tune", "export")],
        [spec.dataset.train_data_sources, spec.dataset.test_data_sources, spec.preprocessing(stored)],
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["train.optim.optimizer=SGD", "train.optim.lr_scheduler=Cosine", "train.retention.mode=off"],
        ["dataset.augmentation.built_in=false", "dataset.augmentation.test_random_resize=800", "model.use_dn=false"],
    ],
)
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_resolved_values_load_back_to_the_same_behaviour_and_set_no_idle_key(path, overrides, saved):
    spec = load_spec(path, overrides)
    text = spec_text(spec)
    again = load_spec(saved(text))
    assert spec_text(again) == text
    assert [key for key in CONDITIONS if is_set(again, key) and not applies(again, key)] == []
    assert behaviour(again) == behaviour(spec)


def test_resolved_values_show_what_the_spec_decides_and_explain_the_rest():
    text = spec_text(None, ["train.pretrained_model_path=a.pth", "train.optim.lr=0.5", "results_dir=/out"])
    train = yaml.safe_load(text)["train"]
    assert (train["optim"]["lr_class_heads"], train["ema"]["enabled"]) == (5, True)
    assert "results_dir: null  # Unset: /out/train\n" in text  # so that results_dir=NAME still moves it
    assert "lr_class_heads: null" in spec_text({})  # which keeps them in one group with the rest
    assert "momentum: null  # Applies only when train.optim.optimizer is SGD.\n" in text
    assert "test_random_resize: null  # Unset: the checkpoint's, if it stores one. Else 800.\n" in text


def test_a_gap_stays_a_gap_and_decides_nothing(saved):
    path = saved(spec_text(saved(spec_text().replace("results_dir: results", "results_dir: ???"))))
    with pytest.raises(DinoExtendError, match="4 problems"):
        load_spec(path, task="train")
    filled = load_spec(path, ["train.pretrained_model_path=a.pth", "results_dir=/out"])
    assert (value_of(filled, "train.ema.enabled"), filled.task_dir("train")) == (True, Path("/out/train"))


def test_the_reference_page_is_current_and_names_every_key():
    script = runpy.run_path(str(ROOT / "scripts" / "make_spec_reference.py"))
    page = script["render"]()
    assert [key for key in FIELDS if f"`{key}`" not in page and f"| `{key.rpartition('.')[2]}` |" not in page] == []
    is_current = script["PAGE"].read_text(encoding="utf-8") == page
    assert is_current, "docs/spec-reference.md is stale. Run: python scripts/make_spec_reference.py"
