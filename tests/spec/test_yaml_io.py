"""A spec as people and their editors save it, and text that must be read exactly as it was typed."""

import pytest

from dino_extend import DinoExtendError
from dino_extend.spec import load_spec
from dino_extend.spec.overrides import path_override

CLEAN = """\
train:
  pretrained_model_path: models/base.pth
  optim:
    lr: 2e-4
dataset:
  ignore_classes: [Café]
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace("models/", ".\\models\\"),
        CLEAN.replace("2e-4", "'0.0002'"),
        CLEAN.replace("[Café]", "Café"),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}model:\nresults_dir: ''\n",
    ],
)
def test_a_saved_variant_reads_like_the_clean_file(write, content):
    clean = load_spec(write(CLEAN))
    assert clean.train.optim.lr == 0.0002
    assert load_spec(write(content)) == clean


def test_class_names_stay_as_typed(write):
    names = ["no", "On", "007", "1.10", "1e3", "12:30", "2024-01-01", "="]
    text = f"model:\n  classes: [{', '.join(names)}]\ndataset:\n  class_aliases: {{010: no, null: 1.0}}"
    spec = load_spec(write(text))
    assert spec.model.classes == names
    assert spec.dataset.class_aliases == {"010": "no", "null": "1.0"}
    assert load_spec(write(spec.to_yaml())) == spec


def test_an_unquoted_off_is_a_retention_mode(write):
    assert load_spec(write("train:\n  retention:\n    mode: off")).train.retention.mode == "off"
    assert load_spec({"train": {"retention": {"mode": False}}}).train.retention.mode == "off"


def test_anchors_and_merges_work(write):
    text = "evaluate: &a {batch_size: 2, conf_threshold: 0.1}\ninference: {<<: *a, batch_size: 3}"
    inference = load_spec(write(text)).inference
    assert (inference.batch_size, inference.conf_threshold) == (3, 0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tseed: 1", "(?s)line 2.*indented with a tab"),
        ("train:\n  seed: 1\ntrain:\n  seed: 2", "train is on line 1 and again on line 3"),
        ('results_dir: "C:\\data"', "(?s)line 1.*single quotes"),
        ('results_dir: "runs\\today"', "results_dir.*single quotes"),
        ("results_dir: C:\\data", "Windows drive"),
        ("train:\n\u00a0\u00a0seed: 1", "non-breaking"),
        ("results_dir:\u00a0a\ntrain:\n  seed: 1", "non-breaking"),
        ("```yaml\ntrain:\n  seed: 1\n```", "backticks"),
        ("train.seed: 1", "own, indented line"),
        ("train:\n  seed:1", "train: should be a section"),
        ("train:\n  freeze: [backbone\nmodel: {}", "not valid YAML at line 3"),
        ("train: {optim: {lr: '0,001'}}", "with a point"),
        ("model: {classes: [a, '', b]}", "entry 1 is empty or null"),
        ("model: {classes: [a, null]}", "entry 1 is empty or null"),
        ("inference:\n  color_map:\n    cat: #ff0000", "color_map.cat: has no value.*quotes"),
        ("results_dir: !!python/name:os.getcwd", "not valid YAML"),
        (CLEAN.encode("cp1252"), "save it as UTF-8"),
        ("# nothing\n", "holds no keys"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(write, content, message):
    with pytest.raises(DinoExtendError, match=message) as refusal:
        load_spec(write(content), task="train")
    assert "spec.yaml" in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DinoExtendError, match=r"Cannot read the spec .*absent\.yaml"):
        load_spec(tmp_path / "absent.yaml")


LOGGER = """\
train:
  loggers:
    - {_target_: 'mine.py:make', version: '1', name: "1e3", every: 1e3, inner: [{_target_: a.b, size: [1, 2]}]}
"""


def test_a_target_keeps_its_arguments_through_a_file_and_another_load(write, tmp_path):
    spec = load_spec(write(LOGGER), ["train.loggers.0.inner.0.size.1=5", "train.loggers.0.tag='2'"])
    inner = [{"_target_": "a.b", "size": [1, 5]}]
    for same in (spec, load_spec(spec), load_spec(write(spec.to_yaml()))):
        [logger] = same.train.loggers
        assert logger.target == f"{tmp_path}/specs/mine.py:make"
        assert logger.arguments == {"version": "1", "name": "1e3", "every": 1000.0, "inner": inner, "tag": "2"}


@pytest.mark.parametrize("value", ["'???'", "'${oc.env:NOT_SET_ANYWHERE}'"])
@pytest.mark.parametrize("text", ["train: {loggers: %s}", "dataset: {augmentation: {transforms: [%s]}}"])
def test_a_gap_in_a_target_stops_only_training(write, text, value):
    path = write(text % f"{{_target_: a.b, inner: {{key: [{value}]}}}}")
    load_spec(path, task="evaluate")
    with pytest.raises(DinoExtendError, match=r"a problem:\n.*inner\.key\.0: (still|cannot resolve)"):
        load_spec(path, task="train")


@pytest.mark.parametrize("name", ["${results_dir}", "a${oops", "it's ${x}"])
def test_a_path_given_as_an_argument_holds_no_reference(write, tmp_path, name):
    spec = load_spec({}, [path_override("inference.results_dir", name)], task="inference")
    for same in (spec, load_spec(spec), load_spec(write(spec.to_yaml()))):
        assert same.task_dir("inference") == tmp_path / "work" / name


def test_the_name_of_the_specs_folder_holds_no_reference(tmp_path, monkeypatch):
    folder = tmp_path / "${odd}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "spec.yaml").write_text(LOGGER + "  results_dir: a\nevaluate: {checkpoint: '${results_dir}/b'}")
    spec = load_spec("spec.yaml", ["inference.checkpoint=c"], task="train")
    paths = (spec.train.results_dir, spec.evaluate.checkpoint, spec.inference.checkpoint)
    assert paths == (folder / "a", folder / "results/b", folder / "c")
    assert load_spec(spec).train.loggers[0].target == f"{folder}/mine.py:make"
