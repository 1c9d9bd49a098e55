import json

import pytest
from pycocotools.coco import COCO

from dino_extend import DinoExtendError, validate
from tests.add_ons import write_add_on
from tests.datasets import BAT, BOX, OLD, coco, found, make_spec, one_box_each, write_coco, write_labels
from tests.tao_cases import tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model") / "base.pth", OLD)


@pytest.fixture
def bats(tmp_path):
    return write_coco(tmp_path, coco([*OLD, BAT], one_box_each("Person", BAT, BAT)))


def test_the_text_and_the_json_show_each_category(checkpoint, bats):
    report = validate(make_spec(checkpoint, bats), ["dataset.num_classes=5"])
    assert "5 Baseball bat 4 Baseball bat 2" in [" ".join(line.split()) for line in str(report).splitlines()]
    assert "this source lacks: Face, Bag" in str(report)
    result = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (result["ok"], result["errors"], result["checkpoint"]) == (True, [], str(checkpoint))
    assert result["sources"][0]["categories"][4] == {"id": 5, "name": BAT, "row": 4, "boxes": 2, "ignored": False}
    assert [entry["status"] for entry in result["classes"]] == ["background", "old", "old", "old", "new"]


def test_every_problem_is_reported_at_once(checkpoint, tmp_path):
    source = write_coco(tmp_path, coco(["Bag", "Drone"], [[("Bag", [5, 5, -50, 1])], [("Drone", BOX)]]))
    (tmp_path / "images" / "p2.jpg").unlink()
    absent = source | {"json_file": str(tmp_path / "absent.json")}
    report = validate(make_spec(checkpoint, source, val_data_sources=[absent]))
    assert set(found(report, "error")) == {"missing_image", "bad_box", "unreadable_source", "unknown_class"}
    with pytest.raises(DinoExtendError, match="4 problems"):
        report.raise_on_errors()


def test_the_data_is_checked_even_with_no_readable_checkpoint(tmp_path, bats):
    (tmp_path / "images" / "p1.jpg").unlink()
    report = validate(make_spec(tmp_path / "absent.pth", bats))
    assert set(found(report, "error")) == {"checkpoint", "missing_image"}
    assert BAT in str(report)


def test_a_spec_for_evaluation_alone(checkpoint, bats):
    report = validate({"dataset": {"test_data_sources": bats}, "evaluate": {"checkpoint": str(checkpoint)}})
    assert report.ok
    assert BAT in found(report, "note")["unknown_class"]


def test_an_add_on_brings_its_class_to_training_and_to_evaluation(checkpoint, bats, tmp_path):
    add_on = write_add_on(checkpoint, BAT, tmp_path / "bat.safetensors")
    to_evaluate = {"dataset": {"test_data_sources": bats}, "evaluate": {"checkpoint": str(checkpoint)}}
    for spec in (make_spec(checkpoint, bats), to_evaluate):
        assert BAT not in [entry["name"] for entry in validate(spec).to_json()["classes"]]
        report = validate(spec, add_ons=add_on)
        assert report.ok and report.to_json()["sources"][0]["categories"][4]["row"] == 4


def test_a_spec_with_no_data_is_not_valid():
    assert list(found(validate({}), "error")) == ["no_sources"]


def test_fixed_annotations_have_class_ids_as_category_ids(checkpoint, tmp_path, bats):
    contents = coco([BAT, "Bag"], one_box_each("Bag"), "v")
    contents["images"][0] |= {"neg_category_ids": [1], "not_exhaustive_category_ids": [2]}
    val = write_coco(tmp_path / "val", contents)
    kitti = write_labels(tmp_path / "kitti", {"a.txt": "Face 0 0 0 10 20 40 60 0 0 0 0 0 0 0"})
    spec = make_spec(checkpoint, bats, kitti, val_data_sources=[val], test_data_sources=val, num_classes=5)
    written = validate(spec, write_fixed=str(tmp_path / "fixed")).written
    assert [path.name for path in written] == ["1_train_train.json", "labels.json", "3_val_train.json"]
    train, labels, val = map(COCO, written)
    assert {class_id: category["name"] for class_id, category in train.cats.items()} == dict(enumerate([*OLD, BAT]))
    assert [(box["category_id"], box["bbox"]) for box in train.anns.values()] == [(1, BOX), (4, BOX), (4, BOX)]
    assert (labels.imgs[1]["file_name"], labels.anns[1]["category_id"]) == ("a.jpg", 2)
    assert (val.imgs[1]["neg_category_ids"], val.imgs[1]["not_exhaustive_category_ids"]) == ([4], [3])


def test_fixing_never_overwrites_an_input_or_writes_bad_data(checkpoint, tmp_path, bats):
    before = (tmp_path / "train.json").read_bytes()
    with pytest.raises(DinoExtendError, match="never overwritten"):
        validate(make_spec(checkpoint, bats, num_classes=5), write_fixed=tmp_path)
    assert (tmp_path / "train.json").read_bytes() == before
    assert not validate(make_spec(checkpoint, bats), write_fixed=tmp_path / "fixed").ok
    assert not (tmp_path / "fixed").exists()
