from dataclasses import replace
from pathlib import Path

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.spec import Spec, load_spec
from dino_extend.spec.keys import FIELDS

STORED = Preprocessing(mean=(0.5, 0.5, 0.5), short_side=240, max_side=400)


def test_output_folders(write, tmp_path):
    spec = load_spec(write("evaluate: {results_dir: scores}"))
    assert spec.task_dir("train") == tmp_path / "work/results/train"
    assert spec.task_dir("compare") == tmp_path / "work/results/compare"
    assert spec.task_dir("evaluate") == tmp_path / "specs/scores"


def test_preprocessing_takes_the_spec_then_the_checkpoint_then_the_defaults():
    spec = load_spec({}, ["dataset.augmentation.test_random_resize=800"])
    assert spec.preprocessing(STORED) == replace(STORED, short_side=800)
    assert load_spec({}).preprocessing(STORED) == STORED
    assert load_spec({}).preprocessing(None) == Preprocessing()


def test_only_the_tasks_own_input_size_stretches():
    spec = load_spec({"inference": {"input_width": 96, "input_height": 64}})
    assert spec.preprocessing(STORED, "inference").stretch_to == (96, 64)
    assert spec.preprocessing(STORED, "evaluate") == spec.preprocessing(STORED, "train") == STORED


def test_yaml_holds_only_what_was_set():
    assert load_spec({"train": {"seed": 1234, "results_dir": ""}}).to_yaml() == "train:\n  seed: 1234\n"


def test_a_mapping_may_hold_python_values():
    source = {"image_dir": Path("a"), "labelled_classes": (1, "b"), "class_names": [0, 1]}
    [loaded] = load_spec({"dataset": {"val_data_sources": (source,)}}).dataset.val_data_sources
    assert (loaded.image_dir, loaded.labelled_classes, loaded.class_names) == (Path.cwd() / "a", ["1", "b"], ["0", "1"])


def test_every_key_is_described():
    assert [key for key, field in FIELDS.items() if not field.description] == []
    assert Spec.model_json_schema()["$defs"]["OptimSpec"]["properties"]["lr"]["default"] == 2e-4
