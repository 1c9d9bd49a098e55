from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dino_extend.data.image_set import Coverage
from dino_extend.prepare.alignment import align
from dino_extend.prepare.class_names import Vocabulary
from tests.datasets import (
    BAT,
    BOX,
    OLD,
    coco,
    found,
    load,
    one_box_each,
    prepare,
    write_coco,
    write_image,
    write_labels,
)
from tests.tao_cases import tiny_checkpoint

NO, SOME, ALL = Coverage.UNLABELLED, Coverage.INCOMPLETE, Coverage.COMPLETE
CLASSES = [*OLD, BAT]
BOXES = [[("Person", BOX), (BAT, [1, 2, 3, 4])], [], [("Bag", [5, 5, 9, 9]), ("Person", [7, 7, 8, 8])]]
IDS = st.integers(0, 10**12) | st.text("abcxyz-", min_size=1)


def images_of(entry, classes=CLASSES):
    source, findings = load(entry)
    return align(source, classes, Vocabulary({}, ()), findings).images


def assert_same(first, second):
    for one, other in zip(astuple(first), astuple(second), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("alignment")


@given(
    ids=st.lists(IDS, min_size=5, max_size=5, unique=True),
    order=st.permutations(CLASSES),
    respell=st.sampled_from([str, str.upper, " {} ".format]),
)
def test_any_numbering_and_order_gives_the_same_targets(folder, ids, order, respell):
    contents = coco(dict(zip(ids, order, strict=True)), BOXES)
    for category in contents["categories"]:
        category["name"] = respell(category["name"])
    images = images_of(write_coco(folder, contents))
    assert images.class_ids.tolist() == [1, 4, 3, 1]
    assert_same(images, images_of(write_coco(folder, coco(dict(enumerate(CLASSES)), BOXES))))


def test_ids_from_one_are_remapped_and_taos_crash_explained(named, tmp_path):
    shifted = prepare(named, write_coco(tmp_path, coco(CLASSES, BOXES)), num_classes=5)
    straight = prepare(named, write_coco(tmp_path, coco(dict(enumerate(CLASSES)), BOXES)), num_classes=5)
    assert_same(shifted.train, straight.train)
    assert "crash on id 5" in found(shifted.report, "note")["ids_remapped"]
    assert "ids_remapped" not in found(straight.report, "note")


def test_a_huge_id_sizes_nothing(named, tmp_path):
    train = prepare(named, write_coco(tmp_path, coco({2_900_000: "Bag"}, one_box_each("Bag")))).train
    assert (train.class_ids.tolist(), train.coverage.shape) == ([3], (1, 4))


def test_each_source_is_matched_by_itself(named, tmp_path):
    first = write_coco(tmp_path / "a", coco({0: "Bag", 1: "Face"}, one_box_each("Bag", "Face")))
    second = write_labels(tmp_path / "b", {"a.txt": "0 0.5 0.5 0.2 0.2"}, class_names=["person"])
    val = write_coco(tmp_path / "c", coco({0: "Face", 1: "Bag"}, one_box_each("Bag", "Face"), "v"))
    experiment = prepare(named, first, second, val_data_sources=[val])
    assert (experiment.train.class_ids.tolist(), experiment.val.class_ids.tolist()) == ([3, 2, 1], [3, 2])
    assert experiment.train.coverage.tolist() == [[2, 0, 2, 2], [2, 0, 2, 2], [2, 2, 0, 0]]


def test_boxes_in_any_order_reach_their_images(tmp_path):
    contents = coco(CLASSES, BOXES)
    contents["annotations"].reverse()
    images = images_of(write_coco(tmp_path, contents))
    assert [images.class_ids[images.span(index)].tolist() for index in range(3)] == [[4, 1], [], [1, 3]]


def test_aliases_and_ignored_classes(named, tmp_path):
    names = ["Man", "Woman", "Boy", "Girl", "Person", "Tree"]
    source = write_coco(tmp_path, coco(names, one_box_each(*names)))
    experiment = prepare(named, source, class_aliases=dict.fromkeys(names[:4], "person"), ignore_classes=["tree"])
    assert experiment.report.ok
    assert (experiment.train.class_ids.tolist(), len(experiment.train)) == ([1] * 5, 6)


def test_a_category_with_no_boxes_needs_no_class(named, tmp_path):
    assert prepare(named, write_coco(tmp_path, coco(["things", "Bag"], one_box_each("Bag")))).report.ok


def test_boxes_of_the_background_are_a_warning(named, tmp_path):
    report = prepare(named, write_coco(tmp_path, coco(OLD, one_box_each("BG", "Bag")))).report
    assert "background_boxes" in found(report, "warning")


def test_fiftyone_exports_with_and_without_classes_agree(shared):
    classes, data = ["BG", "Pawn", "Rook", "Knight", "Bishop"], shared / "data"
    files = [data / "chess" / "extend.json", *(data / "exports" / "fiftyone-chess").glob("*.json")]
    first, *others = (images_of({"image_dir": data / "chess" / "images", "json_file": path}, classes) for path in files)
    assert len(others) == 2
    for other in others:
        assert other.class_ids.tolist() == first.class_ids.tolist()
        np.testing.assert_allclose(other.boxes, first.boxes, atol=0.01)


@pytest.mark.parametrize(
    ("name", "first_class"),
    [("roboflow-chess/_annotations.coco.json", "bishop"), ("labelstudio-boxes/result.json", "drape comm")],
)
def test_category_zero_is_a_class_unless_it_is_a_parent(shared, tmp_path, name, first_class):
    entry = {"image_dir": tmp_path, "json_file": shared / "data" / "exports" / name}
    assert prepare(None, entry).classes[:2] == ["BG", first_class]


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


def test_background_and_filler_classes_are_never_forgotten(tmp_path):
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


def test_the_note_on_taos_ids_is_one_line_for_all_files(named, tmp_path):
    first, second, third = (write_coco(tmp_path, coco(CLASSES, BOXES, name), f"{name}.json") for name in "abc")
    note = found(prepare(named, first, second, val_data_sources=[third], num_classes=5).report, "note")["ids_remapped"]
    assert note.count("TAO") == 1 and "\n" not in note and "2 more files" in note
