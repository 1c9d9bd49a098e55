import shutil

from tests.datasets import BAT, BOX, OLD, coco, found, one_box_each, prepare, write_coco, write_remap


def test_an_image_in_both_splits_is_noticed_under_any_name(named, tmp_path):
    train = write_coco(tmp_path, coco(OLD, one_box_each("Bag", "Bag")))
    contents = coco(OLD, one_box_each("Bag", "Bag", "Bag"), "v")
    contents["images"][0]["file_name"] = "p1.jpg"
    shutil.copy(tmp_path / "images" / "p2.jpg", tmp_path / "images" / "v2.jpg")
    report = prepare(named, train, val_data_sources=[write_coco(tmp_path, contents, "val.json")]).report
    warning = found(report, "warning")["train_val_overlap"]
    assert "2 images" in warning and "p1.jpg" in warning and "v2.jpg is a copy" in warning


def test_the_same_name_for_another_image_is_no_overlap(named, tmp_path):
    train, val = (write_coco(tmp_path / part, coco(OLD, one_box_each("Bag"))) for part in ("train", "val"))
    other = write_coco(tmp_path / "other", coco(OLD, one_box_each("Bag"), "o"))
    shutil.copy(f"{other['image_dir']}/o1.jpg", f"{val['image_dir']}/p1.jpg")
    assert not found(prepare(named, train, val_data_sources=[val]).report, "warning")


def test_more_boxes_than_queries(named, tmp_path):
    source = write_coco(tmp_path, coco(OLD, [[("Bag", BOX)] * 20, [("Bag", BOX)] * 21]))
    warning = found(prepare(named, source).report, "warning")["more_boxes_than_queries"]
    assert "p2.jpg: 21 boxes" in warning and "p1.jpg" not in warning


def test_a_new_class_with_no_boxes_is_a_warning(named, tmp_path):
    report = prepare(write_remap(named, BAT), write_coco(tmp_path, coco(OLD, one_box_each("Bag")))).report
    assert BAT in found(report, "warning")["new_class_without_boxes"]


def test_training_needs_sources_and_boxes(named, tmp_path):
    assert list(found(prepare(named).report, "error")) == ["no_sources"]
    assert list(found(prepare(named, write_coco(tmp_path, coco(OLD, [[]]))).report, "error")) == ["no_boxes"]


def test_with_no_detector_the_specs_architecture_is_checked(tmp_path):
    source = write_coco(tmp_path, coco(OLD, [[("Bag", BOX)] * 301]))
    assert "300 queries" in found(prepare(None, source).report, "warning")["more_boxes_than_queries"]
    assert "vit_large" in found(prepare(None, source, model={"backbone": "vit_large"}).report, "error")["checkpoint"]


def test_max_queries_counts_for_crowded_images_and_is_refused_in_exact_mode(named, tmp_path):
    source = write_coco(tmp_path, coco([*OLD, BAT], [[(BAT, BOX)] * 9]))
    keys = {"num_classes": 5, "model": {"max_queries": 8}}
    report = prepare(named, source, **keys).report
    assert report.ok and "8 queries" in found(report, "warning")["more_boxes_than_queries"]
    assert list(found(prepare(named, source, retention={"mode": "exact"}, **keys).report, "error")) == ["max_queries"]
