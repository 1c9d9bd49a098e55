import pytest

from dino_extend.data.image_set import Coverage
from tests.datasets import BAT, BOX, OLD, coco, found, one_box_each, prepare, write_coco, write_image
from tests.tao_cases import tiny_checkpoint

NO, SOME, ALL = Coverage.UNLABELLED, Coverage.INCOMPLETE, Coverage.COMPLETE


@pytest.fixture
def bats(tmp_path):
    return write_coco(tmp_path, coco([*OLD, BAT], one_box_each("Person", BAT)))


@pytest.mark.parametrize(
    ("keys", "with_person", "without_person"),
    [
        ({}, [ALL, ALL, NO, NO, ALL], [ALL, ALL, NO, NO, ALL]),
        ({"incomplete_classes": ["person"]}, [ALL, SOME, NO, NO, ALL], [ALL, SOME, NO, NO, ALL]),
        ({"labelled_classes": [BAT, "Bag"]}, [ALL, SOME, NO, ALL, ALL], [ALL, NO, NO, ALL, ALL]),
    ],
)
def test_coverage_by_source(named, bats, keys, with_person, without_person):
    assert prepare(named, bats | keys, num_classes=5).train.coverage.tolist() == [with_person, without_person]


def test_a_misspelt_declaration_is_an_error(named, bats):
    report = prepare(named, bats | {"incomplete_classes": ["Persn"]}, num_classes=5).report
    assert 'Did you mean "Person"' in found(report, "error")["unknown_declared_class"]


def test_lvis_fields_decide_image_by_image(named, tmp_path):
    contents = coco(OLD, [[("Person", BOX), ("Face", BOX)], [("Bag", BOX)], []])
    contents["images"][0] |= {"neg_category_ids": [4, 999], "not_exhaustive_category_ids": [3]}
    contents["images"][1] |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
    coverage = prepare(named, write_coco(tmp_path, contents)).train.coverage
    assert coverage.tolist() == [[ALL, ALL, SOME, ALL], [ALL, NO, NO, ALL], [ALL, ALL, ALL, ALL]]


def test_a_class_is_absent_only_if_all_its_aliases_are(named, tmp_path):
    contents = coco(["Man", "Woman", "Bag"], one_box_each("Bag", "Bag"))
    contents["images"][0]["neg_category_ids"] = [1]
    contents["images"][1]["neg_category_ids"] = [1, 2]
    experiment = prepare(named, write_coco(tmp_path, contents), class_aliases={"Man": "Person", "Woman": "Person"})
    assert experiment.train.coverage[:, 1].tolist() == [NO, ALL]


def test_background_and_filler_rows_are_never_forgotten(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "base.pth", ["BG", "Bag", "unused_2"])
    experiment = prepare(
        checkpoint, write_coco(tmp_path, coco(["Bag"], one_box_each("Bag"))), retention={"mode": "off"}
    )
    assert experiment.train.coverage.tolist() == [[ALL, ALL, ALL]]
    assert not found(experiment.report, "warning")


@pytest.mark.parametrize(("mode", "level"), [("off", "warning"), ("distill", "note")])
def test_the_classes_at_risk_are_named(named, bats, mode, level):
    report = prepare(named, bats, num_classes=5, retention={"mode": mode}).report
    assert [summary.name for summary in report.classes if summary.at_risk] == ["Face", "Bag"]
    assert "Face: unlabelled in 2 of 2 images" in found(report, level)["forgetting"]


def test_exact_needs_a_new_class_and_no_old_labels(named, bats, tmp_path):
    report = prepare(named, bats, num_classes=5, retention={"mode": "exact"}).report
    assert report.ok and not found(report, "warning")
    old = write_coco(tmp_path, coco(OLD, one_box_each("Bag")))
    for checkpoint in (named, None):
        assert "nothing_to_train" in found(prepare(checkpoint, old, retention={"mode": "exact"}).report, "error")


def test_replay_sources_follow_the_training_sources(named, bats, tmp_path):
    annotated = write_coco(tmp_path / "old", coco(["Face"], one_box_each("Face"), "o"))
    image = write_image(tmp_path / "bare" / "a.png", size=(30, 20))
    retention = {"replay_sources": [annotated, {"image_dir": str(image.parent)}]}
    experiment = prepare(named, bats, num_classes=5, retention=retention)
    assert experiment.report.ok
    assert experiment.replay.tolist() == [False, False, True, True]
    assert experiment.train.coverage[2:].tolist() == [[ALL, NO, ALL, NO, NO], [ALL, NO, NO, NO, NO]]
    assert (experiment.train.path(3), experiment.train.sizes[3].tolist()) == (image, [30, 20])
