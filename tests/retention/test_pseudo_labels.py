import json

import numpy as np
import pytest

from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import new_checkpoint
from dino_extend.core.detections import Detections
from dino_extend.data.dataset import Supervision
from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.retention import pseudo_labels
from dino_extend.retention.pseudo_labels import derive_threshold, make_pseudo_labels
from dino_extend.retention.strategy import Exact
from dino_extend.spec import Spec

CLASSES = ["BG", "Person", "Face", "Bag", "Bat"]
PERSON, FACE, BAG, BAT = 1, 2, 3, 4
NO, SOME, ALL = Coverage
AS_EXPORTED = [ALL, ALL, NO, NO, ALL]
A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def image_set(*images, coverage=None):
    """Each image is a list of (box, class id)."""
    entries, count = [entry for image in images for entry in image], len(images)
    return ImageSet(
        np.array([f"{index}.jpg".encode() for index in range(count)]),
        np.full((count, 2), 60),
        np.array(coverage or [AS_EXPORTED] * count, np.uint8),
        np.cumsum([0, *map(len, images)]),
        np.array([box for box, _ in entries], np.float32).reshape(-1, 4),
        np.array([class_id for _, class_id in entries], np.int64),
        np.zeros(len(entries), bool),
    )


def found(*entries):
    boxes, class_ids, scores = zip(*entries, strict=True) if entries else ([], [], [])
    return Detections(
        np.array(boxes, np.float32).reshape(-1, 4), np.array(scores, np.float32), np.array(class_ids, np.int64)
    )


def made(images, *detections, thresholds=None):
    return make_pseudo_labels(images, detections, [PERSON, FACE, BAG], thresholds or {})


def listed(detections):
    return list(zip(detections.boxes.tolist(), detections.labels.tolist(), strict=True))


def test_confident_boxes_are_targets_and_uncertain_ones_are_ignore_regions():
    labels = made(image_set([]), found((A, FACE, 0.8), (B, FACE, 0.25), (C, FACE, 0.12)))
    assert (listed(labels.confident[0]), listed(labels.uncertain[0])) == ([(A, FACE)], [(B, FACE)])


def test_a_new_object_that_the_teacher_takes_for_an_old_class_is_not_labelled_so():
    labels = made(image_set([(A, BAT)]), found(([0, 1, 10, 10], BAG, 0.9), ([0, 0, 3, 3], FACE, 0.9)))
    assert (listed(labels.confident[0]), listed(labels.uncertain[0])) == ([([0, 0, 3, 3], FACE)], [])


def test_a_loose_box_on_a_new_object_is_ignored_and_one_beside_an_old_object_is_not():
    loose = [0, 0, 10, 22]
    labels = made(image_set([(A, BAT)], [(A, PERSON)]), *[found((loose, BAG, 0.9))] * 2)
    assert list(map(listed, labels.uncertain)) == [[(loose, BAG)], []]
    assert list(map(listed, labels.confident)) == [[], [(loose, BAG)]]


def test_a_labelled_class_is_completed_only_where_it_is_incomplete():
    images = image_set([(A, PERSON)], [(A, PERSON)], coverage=[AS_EXPORTED, [ALL, SOME, NO, NO, ALL]])
    people = found((A, PERSON, 0.9), (B, PERSON, 0.9))
    assert list(map(listed, made(images, people, people).confident)) == [[], [(B, PERSON)]]


def test_one_object_gets_one_target():
    labels = made(image_set([]), found((A, FACE, 0.8), (A, BAG, 0.7), ([0, 0, 10, 9], FACE, 0.6)))
    assert (listed(labels.confident[0]), listed(labels.uncertain[0])) == ([(A, FACE)], [(A, BAG)])


def test_thresholds_follow_each_classs_scores_unless_the_spec_sets_them():
    assert derive_threshold(np.array([0.1, 0.9, 0.9])) == pytest.approx(0.45)
    assert derive_threshold(np.array([0.35, 0.4])) == derive_threshold(np.array([])) == 0.3
    labels = made(image_set([]), found((A, FACE, 0.6), (B, BAG, 0.6)), thresholds={BAG: 0.7})
    assert (labels.counts(FACE), labels.counts(BAG)) == ((1, 0), (0, 1))


def test_a_detection_that_does_not_recur_in_the_second_view_is_only_an_ignore_region():
    first = found((A, FACE, 0.9), (B, FACE, 0.9), (C, FACE, 0.9))
    second = found((A, FACE, 0.8), (B, BAG, 0.8), (C, FACE, 0.15))
    labels = make_pseudo_labels(image_set([]), [first], [PERSON, FACE, BAG], {}, [second])
    assert (listed(labels.confident[0]), listed(labels.uncertain[0])) == ([(A, FACE)], [(B, FACE), (C, FACE)])


def test_detections_near_the_threshold_do_not_silence_the_warning(capsys):
    images = image_set(*[[(A, PERSON)]] * 8)
    labels = made(images, *[found((B, FACE, 0.9), (C, BAG, 0.35))] * 8)
    pseudo_labels.describe(images, labels, CLASSES)
    assert labels.counts(BAG) == (8, 0)
    assert "hardly show Bag (" in capsys.readouterr().err


def test_pseudo_labels_join_each_images_own():
    images = image_set([(A, BAT)], [], [(C, PERSON)], coverage=[AS_EXPORTED, [ALL, NO, NO, NO, NO], AS_EXPORTED])
    labels = made(images, found((B, FACE, 1.0), (C, BAG, 0.2)), found((A, PERSON, 0.7)), found())
    supervision = pseudo_labels.with_pseudo_labels(pseudo_labels.as_labelled(images), labels)
    per_image = [supervision.labels(index) for index in range(3)]
    assert [image.class_ids.tolist() for image in per_image] == [[BAT, FACE, BAG], [PERSON], [PERSON]]
    assert per_image[0].boxes.tolist() == [A, B, C]
    assert per_image[0].ignored.tolist() == [False, False, True]
    assert per_image[0].is_pseudo.tolist() == [False, True, True]
    assert supervision.exhaustive.tolist() == [[True] * 5, [True] * 4 + [False], [True] * 5]  # bats are unlabelled


def test_a_class_that_is_complete_nowhere_still_gets_background():
    images = image_set([], [], coverage=[[ALL, ALL, SOME, NO, NO], [ALL, SOME, NO, NO, NO]])
    assert pseudo_labels.as_labelled(images).exhaustive[:, 1:4].tolist() == [[True, True, False], [False] * 3]
    assert Supervision.plain(images).exhaustive.all()


def test_an_add_on_sees_only_its_own_classes_and_images():
    unlabelled = [ALL, ALL, NO, NO, NO]
    images = image_set([(A, PERSON)], [(A, PERSON), (B, BAT)], [], coverage=[unlabelled, AS_EXPORTED, AS_EXPORTED])
    start = new_checkpoint({}, Metadata(tuple(CLASSES), untrained_rows=(BAT,)))
    supervision = Exact(Spec(), start, CLASSES, images, np.zeros(3, bool)).targets(None).supervision
    assert [path.name for path in supervision.images.paths()] == ["1.jpg", "2.jpg"]
    first, second = supervision.labels(0), supervision.labels(1)
    assert (first.boxes.tolist(), first.class_ids.tolist(), len(second.class_ids)) == ([B], [BAT], 0)


def test_an_old_class_that_never_appears_is_named(capsys):
    images = image_set(*[[(A, PERSON)]] * 5)
    pseudo_labels.describe(images, made(images, *[found((B, FACE, 0.9))] * 5), CLASSES)
    assert "hardly show Bag (" in capsys.readouterr().err


def test_the_written_labels_say_that_a_model_made_them(tmp_path):
    images = image_set([(A, BAT)])
    pseudo_labels.write_coco(
        tmp_path / "made.json", images, made(images, found((B, FACE, 0.8), (C, BAG, 0.2))), CLASSES
    )
    coco = json.loads((tmp_path / "made.json").read_text())
    assert "Model-labelled" in coco["info"]["description"]
    boxes = [(box["category_id"], box["bbox"], box["model_labelled"], box["doubtful"]) for box in coco["annotations"]]
    assert boxes == [(FACE, [20, 0, 10, 10], True, False), (BAG, [40, 0, 10, 10], True, True)]
    assert [box["iscrowd"] for box in coco["annotations"]] == [0, 1]
