"""A source with no boxes at all."""

import pytest

from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.data.image_set import Coverage
from dino_extend.prepare.evaluation import prepare_evaluation
from dino_extend.spec import DataSource, load_spec
from tests.datasets import CORNERS, OLD, coco, found, one_box_each, prepare, write_coco, write_labels

NO, SOME, ALL = Coverage


@pytest.fixture
def bags(tmp_path):
    return write_coco(tmp_path / "bags", coco(["Bag"], one_box_each("Bag")))


@pytest.fixture
def empty(tmp_path):
    return write_coco(tmp_path / "empty", coco(OLD, [[]] * 6, "e"))


@pytest.mark.parametrize("categories", [OLD, ["Bag"], [], "yolo"])
def test_its_images_hold_no_class_whichever_it_lists(named, bags, tmp_path, categories):
    if categories == "yolo":
        empty = write_labels(tmp_path, {"e1.txt": ""}, format="yolo", class_names=["Bag"])
    else:
        empty = write_coco(tmp_path, coco(categories, [[]], "e"))
    experiment = prepare(named, bags, empty)
    assert experiment.report.ok
    assert experiment.train.coverage.tolist() == [[ALL, NO, NO, ALL], [ALL] * 4]
    assert (
        "has no boxes, so no class is taken to appear in its 1 image" in found(experiment.report, "note")["negatives"]
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"labelled_classes": ["Bag"]}, [ALL, NO, NO, ALL]), ({"incomplete_classes": ["Face"]}, [ALL, ALL, SOME, ALL])],
)
def test_what_the_spec_says_wins(named, bags, empty, keys, expected):
    assert prepare(named, bags, empty | keys).train.coverage[-1].tolist() == expected


def test_an_image_marked_as_unchecked_stays_so_and_the_line_to_add_is_printed(named, bags, tmp_path):
    contents = coco(OLD, [[]], "e")
    contents["images"][0]["neg_category_ids"] = []
    experiment = prepare(named, bags, write_coco(tmp_path, contents))
    assert experiment.train.coverage[-1].tolist() == [ALL, NO, NO, NO]
    assert 'labelled_classes: ["Person", "Face", "Bag"]' in found(experiment.report, "warning")["negatives"]


def test_replay_images_stay_unlabelled(named, bags, empty):
    experiment = prepare(named, bags, retention={"replay_sources": [empty]})
    assert experiment.train.coverage[-1].tolist() == [ALL, NO, NO, NO]
    assert "negatives" not in found(experiment.report, "note")


def test_false_positives_there_count_in_validation_and_in_evaluate(named, bags, empty):
    assert (prepare(named, bags, val_data_sources=[empty]).val.coverage == ALL).all()
    data = prepare_evaluation(load_spec({}), open_checkpoint(named), [DataSource(**empty)])
    assert (data.images.coverage == ALL).all()


def test_negatives_that_seem_to_show_an_old_class_are_warned_of(named, bags, empty, teacher_sees):
    teacher_sees.update({f"e{number}.jpg": [(OLD.index("Person"), CORNERS, 0.9)] for number in range(1, 7)})
    assert 'incomplete_classes: ["Person"]' in found(prepare(named, bags, empty).report, "warning")["incomplete_labels"]
