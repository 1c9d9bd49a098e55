import pytest
import torch
import yaml

from dino_extend.data.image_set import Coverage
from dino_extend.prepare import evidence, prepare_training
from dino_extend.prepare.evidence import detect_old_classes
from dino_extend.spec import TrainSpec, load_spec
from tests.datasets import BAT, CORNERS, OLD, coco, found, make_spec, one_box_each, prepare, write_coco

DISTILL = {"num_classes": 5, "retention": {"mode": "distill"}}  # beside an add-on, the sample is smaller
ELSEWHERE = [60, 10, 90, 50]
PEOPLE, BATS = [f"p{number}.jpg" for number in range(1, 7)], [f"p{number}.jpg" for number in range(7, 13)]


@pytest.fixture
def contents():
    return coco([*OLD, BAT], one_box_each(*["Person"] * 6, *[BAT] * 6))


@pytest.fixture
def bats(tmp_path, contents):
    return write_coco(tmp_path, contents)


@pytest.fixture
def real_model(monkeypatch):
    monkeypatch.setattr(evidence, "detect_old_classes", detect_old_classes)


@pytest.mark.parametrize("seen", [[(1, CORNERS, 0.9), (3, CORNERS, 0.4)], [(3, CORNERS, 0.1)], []])
def test_agreement_or_silence_is_no_objection(nameless, bats, teacher_sees, seen):
    teacher_sees.update(dict.fromkeys(PEOPLE, seen))
    report = prepare(nameless, bats, num_classes=5).report
    assert report.ok and not found(report, "warning")


@pytest.mark.parametrize(("kind", "level"), [("named", "warning"), ("nameless", "error")])
def test_an_old_category_detected_as_another_class(request, bats, teacher_sees, kind, level):
    teacher_sees.update({name: [(3, CORNERS, 0.9)] for name in PEOPLE[:5]})
    report = prepare(request.getfixturevalue(kind), bats, **DISTILL).report
    assert '5 of 6 sampled boxes of "Person" as class 3' in found(report, level)["evidence"]
    assert report.ok == (kind == "named")


def test_lucky_hits_among_scattered_detections_are_no_objection(nameless, bats, teacher_sees):
    teacher_sees.update({name: [(3, CORNERS, 0.9), *[(3, ELSEWHERE, 0.8)] * 10] for name in PEOPLE})
    assert prepare(nameless, bats, num_classes=5).report.ok


def test_a_new_class_taken_for_an_old_one_is_a_note(nameless, bats, teacher_sees):
    teacher_sees.update({name: [(3, CORNERS, 0.9)] for name in BATS})
    report = prepare(nameless, bats, num_classes=5).report
    assert report.ok and not found(report, "warning")
    assert BAT in found(report, "note")["new_class_resembles_old"]


@pytest.fixture
def unboxed_people(teacher_sees):
    teacher_sees.update({name: [(1, ELSEWHERE, 0.9), (2, ELSEWHERE, 0.9)] for name in BATS})


def last_line(report, level):
    return yaml.safe_load(found(report, level)["incomplete_labels"].splitlines()[-1])


def test_a_class_that_often_lacks_its_boxes_is_incomplete_unless_the_source_says_otherwise(named, bats, unboxed_people):
    experiment = prepare(named, bats, num_classes=5)
    assert (experiment.train.coverage[:, [1, 4]] == [Coverage.INCOMPLETE, Coverage.COMPLETE]).all()
    assert not found(experiment.report, "warning")

    stated = prepare(named, bats | last_line(experiment.report, "note"), num_classes=5)
    assert (stated.train.coverage[:, [1, 4]] == Coverage.COMPLETE).all()
    assert last_line(stated.report, "warning") == {"incomplete_classes": ["Person"]}
    assert not found(prepare(named, bats | last_line(stated.report, "warning"), num_classes=5).report, "warning")


def test_a_released_run_and_plain_fine_tuning_keep_the_stated_coverage(named, bats, unboxed_people):
    released = prepare_training(load_spec(make_spec(named, bats, num_classes=5)), as_released=True)
    for experiment in (released, prepare(named, bats, num_classes=5, retention={"mode": "off"})):
        assert (experiment.train.coverage[:, 1] == Coverage.COMPLETE).all()
        assert "incomplete_labels" in found(experiment.report, "warning")


def test_a_rerun_samples_the_same_training_images(named, tmp_path, teacher_sees):
    """It has `auto`'s choice of mode, and may have other validation data and another order."""
    contents = coco([*OLD, BAT], one_box_each(*["Person", BAT] * 20))
    prepare(named, write_coco(tmp_path, contents), num_classes=5)
    source = write_coco(tmp_path, {key: entries[::-1] for key, entries in contents.items()})
    val = write_coco(tmp_path, coco(OLD, one_box_each("Bag", "Face"), "v"), "val.json")
    prepare(named, source, num_classes=5, retention={"mode": "exact"}, val_data_sources=val)
    first, second = teacher_sees.runs
    assert first == [name for name in second if name.startswith("p")]


def test_detections_inside_a_crowd_need_no_box(named, tmp_path, contents, teacher_sees):
    crowd = {"category_id": 2, "bbox": [0, 0, 100, 80], "iscrowd": 1}
    contents["annotations"] += [crowd | {"image_id": image["id"]} for image in contents["images"]]
    teacher_sees.update({name: [(1, ELSEWHERE, 0.9)] for name in BATS})
    assert "incomplete_labels" not in found(
        prepare(named, write_coco(tmp_path, contents), num_classes=5).report, "note"
    )


def test_the_sample_is_small_repeatable_and_has_the_rare_class(named, tmp_path, teacher_sees):
    source = write_coco(tmp_path, coco(OLD, one_box_each(*["Person"] * 40, "Bag")))
    for _ in range(2):
        prepare(named, source)
    first, second = teacher_sees.runs
    assert first == second
    assert len(set(first)) == 16 and "p41.jpg" in first


def test_random_weights_do_not_object(nameless, bats, real_model):
    assert prepare(nameless, bats, num_classes=5).report.ok


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "objects"), [("BG,RBC,WBC", False), ("BG,WBC,RBC", True)])
def test_a_real_model_notices_swapped_names(shared, real_model, classes, objects):
    spec = load_spec(shared / "data" / "bccd" / "train.yaml", ["dataset.num_classes=4", f"model.classes=[{classes}]"])
    assert ("evidence" in found(prepare_training(spec).report, "warning")) == objects


@pytest.mark.parametrize(
    ("keys", "environment", "device"),
    [
        ({"gpu_ids": [2]}, {}, "cuda:2"),
        ({"num_gpus": 2}, {"LOCAL_RANK": "1"}, "cuda:1"),
        ({"gpu_ids": [2, 3]}, {"LOCAL_RANK": "1"}, "cuda:3"),
        ({"gpu_ids": [2, 3]}, {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}, "cuda:1"),
        ({}, {"SLURM_LOCALID": "3"}, "cuda:3"),
        ({"num_gpus": 0}, {}, "cpu"),
    ],
)
def test_each_rank_checks_on_its_own_gpu(monkeypatch, keys, environment, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(evidence.os, "environ", environment)
    assert evidence.training_device(TrainSpec(**keys)) == torch.device(device)
