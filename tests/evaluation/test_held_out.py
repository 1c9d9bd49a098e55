from dino_extend.evaluation.held_out import check_held_out
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

CLASSES = ["Cat", "Dog", "Fox"]


def test_agreement_and_added_detections_are_counted_by_class():
    before = [found((0, LEFT, 0.9), (0, MIDDLE, 0.5), (0, RIGHT, 0.35))]
    after = [found((0, LEFT, 0.31), (0, RIGHT, 0.9), (1, MIDDLE, 0.9))]
    held_out = check_held_out(image_set([[]], 3), CLASSES, before, after, [0, 1], {})
    assert held_out.to_json()["old_classes"] == [
        {"row": 0, "name": "Cat", "agreement": {"confident": 2, "survived": 1, "share": 0.5}, "added": 0},
        {"row": 1, "name": "Dog", "agreement": None, "added": 1},
    ]
    assert "50.0%" in str(held_out) and "not with ground truth" in held_out.note


def test_false_positives_are_counted_at_the_suggested_threshold_or_a_stated_fallback():
    after = [found((2, LEFT, 0.6), (2, MIDDLE, 0.25)), found((2, LEFT, 0.3)), found((2, LEFT, 0.1))]
    suggested, fallback = (
        check_held_out(image_set([[]] * 3, 3), CLASSES, [found()] * 3, after, [0, 1], {2: threshold})
        for threshold in (0.2, None)
    )
    assert (suggested.new[2].false_positives, suggested.new[2].images_with_false_positives) == (3, 2)
    assert (fallback.new[2].false_positives, fallback.new[2].threshold) == (1, 0.5)
    assert "fallback" in str(fallback) and "fallback" not in str(suggested)


def test_a_labelled_object_or_crowd_of_the_new_class_is_no_false_positive():
    images = image_set([[(2, LEFT), (0, MIDDLE), (2, (55, 0, 96, 64), "crowd")]], 3)
    after = [found((2, LEFT, 0.9), (2, LEFT, 0.8), (2, MIDDLE, 0.9), (2, RIGHT, 0.9))]
    assert check_held_out(images, CLASSES, [found()], after, [0, 1], {2: 0.5}).new[2].false_positives == 2
