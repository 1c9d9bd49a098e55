import pytest

from tests.datasets import BAT, BOX, OLD, coco, found, one_box_each, prepare, write_coco, write_remap


@pytest.mark.parametrize(("empty", "level"), [(1, "note"), (4, "warning")])
def test_images_that_will_be_learnt_as_background_are_counted(named, tmp_path, empty, level):
    source = write_coco(tmp_path, coco(OLD, [*one_box_each("Bag", "Bag"), *[[]] * empty]))
    headline, *names = found(prepare(named, source).report, level)["background_images"].splitlines()
    assert f"of {2 + empty} with no boxes" in headline and len(names) == empty
    (tmp_path / "unreached.txt").write_text("\n".join(names))
    experiment = prepare(named, source | {"exclude_list": str(tmp_path / "unreached.txt")})
    assert len(experiment.train) == 2 and "background_images" not in found(experiment.report, level)


@pytest.mark.parametrize(("others", "level"), [(1, "warning"), (12, "note")])
def test_boxes_that_shrink_to_almost_nothing_are_counted(named, tmp_path, others, level):
    source = write_coco(tmp_path, coco(OLD, [[("Bag", [5, 5, 4.5, 4.5]), *[("Bag", BOX)] * others]]))
    text = found(prepare(named, source).report, level)["tiny_boxes"]
    assert f"1 box of {1 + others}" in text and "tiles" in text and "p1.jpg: Bag, 3.6 pixels" in text
    assert "tiny_boxes" not in found(prepare(named, source, augmentation={"test_random_resize": 80}).report, level)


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
