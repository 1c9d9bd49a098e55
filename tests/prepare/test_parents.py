import numpy as np
import pytest

from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.detections import Detections
from dino_extend.data.image_set import Coverage
from dino_extend.prepare import prepare_evaluation
from dino_extend.retention.pseudo_labels import as_labelled, make_pseudo_labels, with_pseudo_labels
from dino_extend.spec import load_spec
from tests.datasets import BOX, CORNERS, coco, found, one_box_each, prepare, write_coco

PERSON, CHILD = 1, 4
NEARLY, FAR = [11, 20, 30, 40], [60, 10, 20, 20]
DECLARED = {"num_classes": 5, "model": {"class_parents": {"child": "person"}}}


@pytest.fixture
def children(tmp_path):
    return write_coco(tmp_path, coco(["Child"], one_box_each(*["Child"] * 3)))


def test_a_box_of_a_kind_is_a_target_of_the_parent_too_and_labels_none_of_its_other_objects(named, children):
    images = prepare(named, children, **DECLARED).train.select([0])
    assert (images.class_ids.tolist(), images.boxes.tolist()) == ([CHILD, PERSON], [CORNERS] * 2)
    assert images.coverage[0, [PERSON, CHILD]].tolist() == [Coverage.UNLABELLED, Coverage.COMPLETE]
    seen = Detections(np.float32([CORNERS, [60, 10, 80, 30]]), np.float32([0.9, 0.9]), np.array([PERSON] * 2))
    targets = with_pseudo_labels(as_labelled(images), make_pseudo_labels(images, [seen], [PERSON], {})).labels(0)
    assert targets.boxes[(targets.class_ids == PERSON) & ~targets.ignored].tolist() == seen.boxes.tolist()


def test_an_object_that_is_labelled_as_both_counts_once(named, tmp_path):
    source = write_coco(tmp_path, coco(["Child", "Person"], [[("Person", NEARLY), ("Child", BOX), ("Person", FAR)]]))
    trained = prepare(named, source, **DECLARED).train
    validated = prepare(
        named,
        write_coco(tmp_path, coco(["Child"], one_box_each("Child")), "other.json"),
        val_data_sources=source,
        **DECLARED,
    ).val
    assert sorted(trained.boxes[trained.class_ids == PERSON, 0]) == [BOX[0], FAR[0]]
    assert sorted(validated.boxes[validated.class_ids == PERSON, 0]) == [NEARLY[0], FAR[0]]


def test_a_model_that_lacks_the_kind_is_evaluated_on_its_boxes_as_every_ancestor(named, children):
    parents = {"Child": "Face", "Face": "Person"}
    spec = load_spec({"dataset": {"test_data_sources": children}, "model": {"class_parents": parents}})
    images = prepare_evaluation(spec, open_checkpoint(named), spec.dataset.test_data_sources).images
    assert images.box_counts().tolist() == [0, 3, 3, 0]


@pytest.mark.parametrize("mode", ["auto", "exact", "distill"])
def test_the_teachers_detections_suggest_the_declaration(named, children, teacher_sees, mode):
    teacher_sees.update({f"p{number}.jpg": [(PERSON, CORNERS, 0.9)] for number in (1, 2, 3)})
    retention = {"mode": mode}
    note = found(prepare(named, children, num_classes=5, retention=retention).report, "note")["new_class_resembles_old"]
    assert 'model.class_parents: {"Child": "Person"}' in note
    assert ('model.class_replaces: {"Child": ["Person"]}' in note) == (mode != "distill")
    assert "new_class_resembles_old" not in found(
        prepare(named, children, retention=retention, **DECLARED).report, "note"
    )


def test_beside_an_add_on_the_teacher_sees_only_a_few_images_of_a_new_class(named, tmp_path, teacher_sees):
    prepare(named, write_coco(tmp_path, coco(["Child"], one_box_each(*["Child"] * 20))), num_classes=5)
    assert [len(run) for run in teacher_sees.runs] == [4]


def test_replay_images_may_hold_the_kind(named, children):
    retention = {"replay_sources": {"image_dir": children["image_dir"]}}
    assert "replay_negatives" in found(prepare(named, children, retention=retention, **DECLARED).report, "warning")


@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ({"Child": "Persn"}, 'Did you mean "Person"'),
        ({"Chld": "Person"}, 'Did you mean "Child"'),
        ({"Child": "Face", "Face": "Child"}, "a kind of itself"),
        ({"Face": "Child"}, "has not learnt"),
    ],
)
def test_refusals(named, children, parents, message):
    report = prepare(named, children, num_classes=5, model={"class_parents": parents}).report
    assert message in "".join(found(report, "error").values())
