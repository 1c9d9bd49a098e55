import numpy as np
import pytest

from dino_extend.evaluation.matching import match_classes
from dino_extend.evaluation.thresholds import shift_to_half, suggested_threshold
from tests.evaluation.scenes import LEFT, MIDDLE, found, image_set


def scene(boxes_by_image, hit=0.9, false=0.1):
    """Each box is detected at the score `hit`, and each image has a false positive at the score `false`."""
    boxes = [[(8 * at, 50, 8 * at + 6, 60) for at in range(count)] for count in boxes_by_image]
    truth = image_set([[(0, box) for box in own] for own in boxes], 1)
    return truth, [found((0, MIDDLE, false), *((0, box, hit) for box in own)) for own in boxes]


def threshold(truth, detections):
    return suggested_threshold(match_classes(truth, detections)[0])


@pytest.mark.parametrize(("hit", "false", "middle"), [(0.9, 0.1, 0.5), (0.2, 0.01, 0.048), (0.99, 0.8, 0.952)])
def test_it_lies_midway_in_logits_between_the_objects_and_the_false_positives(hit, false, middle):
    assert threshold(*scene([4, 3, 3], hit, false)) == pytest.approx(middle, rel=0.05)


@pytest.mark.parametrize("boxes_by_image", [[1], [1, 0, 0], [3, 3, 3], [10], [6, 6, 0]])
def test_it_needs_ten_boxes_in_three_images(boxes_by_image):
    assert threshold(*scene(boxes_by_image)) is None


def test_a_class_that_no_threshold_would_serve_gets_none():
    truth = image_set([[(0, LEFT)]] * 20, 1)
    assert threshold(truth, [found((0, LEFT, 0.3), (0, MIDDLE, 0.9))] + [found((0, MIDDLE, 0.9))] * 19) is None


@pytest.mark.parametrize(("hit", "false"), [(0.2, 0.01), (0.99, 0.8), (0.9, 0.1)])
def test_the_shift_makes_a_half_the_threshold_and_keeps_the_same_detections(hit, false):
    truth, detections = scene([4, 3, 3], hit, false)
    suggested = threshold(truth, detections)
    shifted = [each.shifted({0: shift_to_half(suggested)}) for each in detections]
    assert threshold(truth, shifted) == pytest.approx(0.5)
    for before, after in zip(detections, shifted, strict=True):
        np.testing.assert_array_equal(after.above(0.5).boxes, before.above(suggested).boxes)


def test_a_shift_changes_only_its_own_class_and_keeps_the_best_first():
    shifted = found((0, LEFT, 0.6), (1, MIDDLE, 0.5)).shifted({1: np.log(3)})
    assert shifted.labels.tolist() == [1, 0] and shifted.scores.tolist() == [0.75, np.float32(0.6)]
