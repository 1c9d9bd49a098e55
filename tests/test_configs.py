"""Each worked spec runs on a tiny stand-in for PeopleNet and Open Images, laid out where the spec expects them."""

import shutil
from pathlib import Path

import pytest

import dino_extend
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.data.image_set import Coverage
from dino_extend.prepare import prepare_training
from dino_extend.spec.values import CONDITIONS, applies, is_set
from tests.datasets import BAT, BOX, OLD, coco, write_coco
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import SMALL_IMAGES, changed

CONFIGS = Path(__file__).parents[1] / "configs"
OPEN_IMAGES = [BAT, "Boy", "Human face", "Man"]
SMALL = [
    *(f"dataset.augmentation.{key}={value}" for key, value in SMALL_IMAGES.items()),
    *("dataset.workers=0", "train.num_epochs=1", "train.num_gpus=0", "train.precision=fp32", "model.dn_number=1"),
]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    for path in (*CONFIGS.glob("*.yaml"), CONFIGS / "mine.py"):
        shutil.copy(path, folder)
    tiny_checkpoint(folder / "model" / "peoplenet.pth", len(OLD))
    for split in ("train", "validation"):
        boxes = [[(BAT, [50, 10, 30, 40]), (name, BOX)] for name in ("Man", "Human face")]
        write_coco(folder / "data" / split, coco(OPEN_IMAGES, boxes, split), "labels.json")
        (folder / "data" / split / "images").rename(folder / "data" / split / "data")
    return folder


@pytest.fixture(scope="module")
def peoplenet(configs):
    spec = configs / "peoplenet_baseball_bat.yaml"
    dino_extend.train(spec, SMALL)
    return spec


def test_each_is_tested_here_and_has_no_idle_key():
    specs = {path.stem: dino_extend.load_spec(path) for path in CONFIGS.glob("*.yaml")}
    assert specs.keys() == {"peoplenet_baseball_bat", "exact", "own_backbone", "tune", "from_backbone"}
    assert [key for spec in specs.values() for key in CONDITIONS if is_set(spec, key) and not applies(spec, key)] == []


def test_peoplenet_takes_open_images_people_as_some_of_the_people(configs):
    experiment = prepare_training(dino_extend.load_spec(configs / "peoplenet_baseball_bat.yaml", SMALL))
    assert experiment.report.ok
    assert experiment.classes == [*OLD, BAT]
    assert experiment.train.box_counts().tolist() == [0, 1, 1, 0, 2]
    assert set(experiment.train.coverage[:, OLD.index("Person")]) == {Coverage.INCOMPLETE}


@pytest.mark.slow
def test_peoplenet_trains_and_its_other_sections_find_the_result(peoplenet):
    dino_extend.evaluate(peoplenet, SMALL)
    assert (peoplenet.parent / "results/baseball_bat/evaluate/results.json").is_file()
    assert list(dino_extend.inference(peoplenet, SMALL).classes) == [*OLD, BAT]


@pytest.mark.slow
def test_peoplenet_exports(peoplenet):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    dino_extend.export(peoplenet, [*SMALL, "export.input_width=96", "export.input_height=64"])
    graph = onnx.load(peoplenet.parent / "results/baseball_bat/export/peoplenet_baseball_bat.onnx").graph
    assert graph.output[0].type.tensor_type.shape.dim[2].dim_value == 5


@pytest.mark.slow
def test_exact_changes_no_old_weight_but_for_adding_rows(configs):
    result = dino_extend.train(configs / "exact.yaml", SMALL)
    assert result.exact and result.add_on == configs / "results/exact/train/baseball_bat.safetensors"
    different = changed(configs / "model/peoplenet.pth", result.checkpoint)
    assert [key for key in different if "class_embed" not in key and "label_enc" not in key] == []


@pytest.mark.slow
def test_own_backbone_is_trained_and_saved(configs):
    result = dino_extend.train(configs / "own_backbone.yaml", SMALL)
    assert any(key.endswith("stages.4.0.weight") for key in open_checkpoint(result.checkpoint).tensors)


@pytest.mark.slow
def test_tune_writes_a_best_spec_from_its_space(configs):
    pytest.importorskip("optuna")
    result = dino_extend.tune(configs / "tune.yaml", [*SMALL, "tune.num_trials=1", "tune.max_drop=100"])
    assert dino_extend.load_spec(result.best_spec).train.optim.lr_scheduler in ("StepLR", "Cosine")


@pytest.mark.slow
def test_from_backbone_learns_the_datas_classes(configs):
    sources = [
        f"dataset.{role}_data_sources.0.{key}={configs / 'data' / split / name}"
        for role, split in (("train", "train"), ("val", "validation"))
        for key, name in (("image_dir", "data"), ("json_file", "labels.json"))
    ]
    tiny = ["backbone=resnet_34", "pretrained_backbone_path=null", "enc_layers=1", "dec_layers=1", "num_queries=20"]
    overrides = [*SMALL, *sources, *(f"model.{setting}" for setting in tiny), f"results_dir={configs / 'new'}"]
    experiment = prepare_training(dino_extend.load_spec(configs / "from_backbone.yaml", overrides, task="train"))
    assert experiment.report.ok
    assert experiment.classes == ["BG", *OPEN_IMAGES]
