"""Text that must reach its reader as it was typed: `_target_` arguments, and paths that hold `${`."""

import pytest

from dino_extend import DinoExtendError
from dino_extend.spec import load_spec
from dino_extend.spec.overrides import path_override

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
