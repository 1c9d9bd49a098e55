"""Each image has a cat, which is an old class, and a fox, which is new."""

from dataclasses import replace

import pytest

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.comparison import compare_detections
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

CLASSES, CAT, FOX = ["Cat", "Fox"], (0, LEFT, 0.9), (1, RIGHT, 0.9)


def detections(foxes, images):
    return [found(CAT, FOX)] * foxes + [found(CAT)] * (images - foxes)


def compared(foxes, images=40, foxes_before=None):
    truth = image_set([[(0, LEFT), (1, RIGHT)]] * images, 2)
    before, continued = detections(foxes_before or 0, images), [] if foxes_before is None else [1]
    return compare_detections(truth, CLASSES, before, detections(foxes, images), [0], continued_ids=continued)


def test_a_class_that_is_detected_is_learnt():
    comparison = compared(30)
    assert str(comparison).startswith("Old classes: kept\n") and "\nNew classes: learnt\n" in str(comparison)
    assert (comparison.learning.reasons, comparison.learning.advice, comparison.failures) == ([], "", [])
    assert comparison.to_json()["learning"]["per_class"][0]["detail"] == "with 75.2 AP on 40 boxes"


@pytest.mark.parametrize(("foxes", "ap"), [(0, "0.0"), (1, "3.0"), (3, "7.9")])
def test_a_class_that_is_hardly_detected_is_a_failure_though_the_old_ones_are_kept(foxes, ap):
    comparison = compared(foxes)
    assert comparison.verdict.status == "kept" and comparison.to_json()["learning"]["status"] == "not learnt"
    assert comparison.failures == [f"New classes: not learnt. Fox: not learnt, with {ap} AP on 40 boxes."]
    assert "New classes: not learnt" in str(comparison) and "dino-extend preview" in comparison.learning.advice


@pytest.mark.parametrize(("foxes", "status"), [(40, "learnt"), (29, "learnt"), (20, "worse than before")])
def test_a_class_that_trains_on_is_compared_with_what_it_was(foxes, status):
    comparison = compared(foxes, foxes_before=30)
    worse = "New classes: worse than before. Fox: worse than before, with 50.5 AP on 40 boxes, where it had 75.2."
    assert comparison.learning.status == status and comparison.failures == [worse] * (status != "learnt")


@pytest.mark.parametrize(
    ("foxes", "images", "seen", "reason"),
    [
        (0, 0, False, "it has no validation boxes"),
        (0, 4, False, "which are too few"),
        (4, 4, False, "which are too few"),
        (40, 40, True, "training saw every validation image"),
    ],
)
def test_without_evidence_it_is_not_verified_which_is_no_failure(foxes, images, seen, reason):
    comparison = replace(compared(foxes, images), measures_seen=seen)
    assert comparison.learning.status == "not verified" and reason in comparison.learning.reasons[0]
    assert comparison.failures == []


def test_a_class_that_fails_even_on_the_training_images_is_not_learnt():
    assert replace(compared(0), measures_seen=True).learning.status == "not learnt"


def test_the_worst_class_decides_and_is_named_first():
    truth = image_set([[(1, LEFT), (2, RIGHT)]] * 8, 3)
    after = [found((1, LEFT, 0.9))] * 8
    learning = compare_detections(truth, ["Owl", "Cat", "Fox"], [found()] * 8, after, []).learning
    assert [one.status for one in learning.per_class.values()] == ["not verified", "learnt", "not learnt"]
    assert learning.failed and [reason[:3] for reason in learning.reasons] == ["Fox", "Owl"]


def test_detections_on_images_that_are_not_labelled_for_the_class_are_counted():
    truth = image_set([[(0, LEFT), (1, RIGHT)]] * 20 + [[(0, LEFT)]] * 50, 2)
    truth.coverage[20:, 1] = Coverage.UNLABELLED
    planted = found(CAT, *((1, box, 0.99) for box in (LEFT, MIDDLE, RIGHT)), (1, (0, 40, 9, 50), 0.01))
    quiet, firing = (
        compare_detections(truth, CLASSES, detections(0, 70), [found(CAT, FOX)] * 20 + [rest] * 50, [0])
        for rest in (found(CAT), planted)
    )
    assert quiet.means() == firing.means() and quiet.learning.reasons == []
    assert "Fox has 150 detections in the 50 images not labelled for it" in str(firing)
    (entry,) = firing.to_json()["learning"]["per_class"]
    assert (entry["detections_there"], entry["unlabelled_images"]) == (150, 50)


def test_without_new_classes_there_is_nothing_to_learn():
    comparison = compare_detections(image_set([[(0, LEFT)]], 1), ["Cat"], [found(CAT)], [found(CAT)], [0])
    assert comparison.learning is comparison.to_json()["learning"] is None and "New classes" not in str(comparison)
