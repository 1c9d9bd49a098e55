import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dino_extend import DinoExtendError, evaluate
from tests.evaluation.scenes import labelled_project
from tests.tao_cases import tiny_checkpoint


@pytest.fixture
def spec(tmp_path):
    """The checkpoint is where training leaves it. The data's ids are not the class ids, nor in their order."""
    checkpoint = tiny_checkpoint(tmp_path / "results/train/dino_model_latest.pth", ["BG", "Cat", "Dog", "Owl"])
    return labelled_project(tmp_path, checkpoint, {"Cat": 2_900_000, "Dog": 0})


def read(path):
    return json.loads(path.read_bytes())


def test_metrics_equal_pycocotools_on_the_files(spec, tmp_path):
    result = evaluate(spec)
    truth = COCO(tmp_path / "labels.json")
    oracle = COCOeval(truth, truth.loadRes(str(tmp_path / "results/evaluate/detections.json")), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    results = read(tmp_path / "results/evaluate/results.json")
    assert 0 < results["mAP"] == result.mAP < 1
    assert [results["mAP"], results["mAP50"]] == pytest.approx(oracle.stats[:2])
    dog, cat = oracle.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    per_class = {entry["name"]: entry["AP"] for entry in results["per_class"]}
    assert per_class == pytest.approx({"Cat": cat, "Dog": dog, "Owl": None})
    assert f"{100 * cat:.1f}" in str(result)
    assert results["input_size"]["short_side"] == 64 and "Input size: short side 64" in str(result)
    assert {entry["category_id"] for entry in read(result.detections_file)} == {0, 2_900_000}


def test_status_is_logged_and_the_checkpoint_chosen_is_named(spec, tmp_path, capsys):
    result = evaluate(spec)
    lines = [json.loads(line) for line in (tmp_path / "results/evaluate/status.json").read_text().splitlines()]
    assert [line["status"] for line in lines] == ["STARTED", "RUNNING", "SUCCESS"]
    assert lines[1]["kpi"] == {"test_mAP": result.mAP, "test_mAP50": result.mAP50}
    assert "dino_model_latest.pth is used" in capsys.readouterr().err


def test_batch_size_and_padding_change_nothing(spec):
    first = read(evaluate(spec, ["dataset.batch_size=1", "dataset.augmentation.fixed_padding=False"]).detections_file)
    assert (
        read(evaluate(spec, ["evaluate.batch_size=3", "dataset.augmentation.fixed_padding=True"]).detections_file)
        == first
    )


def test_threshold_and_count_limit_the_detections(spec):
    scores = sorted(entry["score"] for entry in read(evaluate(spec).detections_file))
    kept = read(evaluate(spec, [f"evaluate.conf_threshold={scores[-10]}"]).detections_file)
    assert sorted(entry["score"] for entry in kept) == scores[-10:]
    assert len(read(evaluate(spec, ["model.num_select=4"]).detections_file)) <= 3 * 4
    nothing = evaluate(spec, ["evaluate.conf_threshold=1"])
    assert (nothing.mAP, read(nothing.detections_file)) == (0, [])


def test_eval_class_ids_are_the_data_sets_ids(spec):
    dog = evaluate(spec).scores.per_class[2].ap
    assert [entry.ap for entry in evaluate(spec, ["dataset.eval_class_ids=[0]"]).scores.per_class] == [
        None,
        None,
        dog,
        None,
    ]
    with pytest.raises(DinoExtendError, match=r"eval_class_ids has 1, .*2900000 \(Cat\)"):
        evaluate(spec, ["dataset.eval_class_ids=[1]"])


def test_validation_sources_stand_in_for_test_sources(spec):
    expected = evaluate(spec).mAP
    spec.write_text(spec.read_text().replace("test_data_sources", "val_data_sources"))
    assert evaluate(spec).mAP == expected
    spec.write_text(spec.read_text().replace("val_data_sources", "train_data_sources"))
    with pytest.raises(DinoExtendError, match=r"Set dataset\.test_data_sources"):
        evaluate(spec)


def test_with_no_checkpoint_it_asks_for_one(spec, tmp_path):
    with pytest.raises(DinoExtendError, match=r"Add evaluate\.checkpoint=PATH"):
        evaluate(spec, [f"results_dir={tmp_path / 'fresh'}"])


def test_annotations_are_never_overwritten(spec, tmp_path):
    labels = shutil.copy(tmp_path / "labels.json", tmp_path / "results.json")
    with pytest.raises(DinoExtendError, match="is an input"):
        evaluate(spec, [f"dataset.test_data_sources.json_file={labels}", f"evaluate.results_dir={tmp_path}"])
    assert read(labels) == read(tmp_path / "labels.json")


@pytest.mark.slow
def test_the_blood_cell_detector_scores_as_it_does_in_tao(shared, tmp_path):
    folder = shared / "data/bccd"
    result = evaluate(folder / "train.yaml", [f"evaluate.checkpoint={folder / 'base.pth'}", f"results_dir={tmp_path}"])
    measured = {entry.name: 100 * entry.ap for entry in result.scores.listed().values()}
    assert measured == pytest.approx({"RBC": 49.7, "WBC": 76.0}, abs=0.5)
