import numpy as np
import pytest
from PIL import Image

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.crops import crop_around
from dino_extend.evaluation.mistakes import find_mistakes
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

CLASSES, HALVES = ["cat", "dog"], np.array([0.5, 0.5])
BESIDE_LEFT = (12, 0, 32, 20)


def mistakes_of(labels, *detections, thresholds=HALVES):
    """Another image holds a cat and a dog, which are detected at a score of 0.6."""
    images = image_set([labels, [(0, LEFT), (1, RIGHT)]], 2)
    return find_mistakes(images, [found(*detections), found((0, LEFT, 0.6), (1, RIGHT, 0.6))], CLASSES, thresholds)


@pytest.mark.parametrize(
    ("labels", "detections", "kind", "cost"),
    [
        ([(0, LEFT)], [], "missed", (1 - 51 / 101) / 2),
        ([], [(0, MIDDLE, 0.9)], "false_positive", 0.25),
        ([(0, LEFT)], [(0, LEFT, 0.9), (0, LEFT, 0.8)], "false_positive", 50 / 101 / 3 / 2),
        ([(0, LEFT)], [(0, BESIDE_LEFT, 0.9)], "poor_box", (1 - 51 / 101 / 2) / 2),
        ([(0, LEFT)], [(1, LEFT, 0.9)], "confused", (50 / 101 + 0.5) / 2),
    ],
)
def test_each_kind_has_the_ap_that_correcting_it_gains(labels, detections, kind, cost):
    mistakes = mistakes_of(labels, *detections)
    assert [one.kind for one in mistakes] == [kind]
    assert mistakes.costs == pytest.approx(dict.fromkeys(mistakes.costs, 0) | {kind: cost})
    assert mistakes.scores.mAP50 + cost == pytest.approx(1)


def test_the_surest_false_positive_and_the_faintest_miss_come_first():
    mistakes = mistakes_of([(0, LEFT), (0, MIDDLE)], (0, LEFT, 0.4), (1, RIGHT, 0.7), (0, RIGHT, 0.9))
    assert [one.caption(CLASSES) for one in mistakes.by_kind["missed"]] == ["cat, not detected", "cat, scoring 0.40"]
    assert [one.detection.class_id for one in mistakes.by_kind["false_positive"]] == [0, 1]


def test_nothing_is_false_in_an_ignore_region_or_where_the_labels_are_incomplete():
    assert not list(mistakes_of([(0, (0, 0, 60, 40), "crowd")], (0, MIDDLE, 0.9)))
    images = image_set([[(0, LEFT)]], 2)
    images.coverage[:] = Coverage.INCOMPLETE
    assert not list(find_mistakes(images, [found((0, LEFT, 0.9), (0, RIGHT, 0.9))], CLASSES, HALVES))


def test_each_class_has_its_threshold_and_an_infinite_one_leaves_it_out():
    mistakes = mistakes_of([(0, LEFT), (1, RIGHT)], (0, LEFT, 0.3), thresholds=np.array([0.2, np.inf]))
    assert (list(mistakes), mistakes.scores.mAP) == ([], 1)


@pytest.mark.parametrize("box", [(300, 200, 340, 260), (0, 0, 5, 5), (0, 0, 640, 480), (630, 10, 640, 470)])
def test_a_crop_holds_its_box_and_stays_in_the_image(box):
    left, top, right, bottom = crop_around(Image.new("RGB", (640, 480)), [box]).window
    assert 0 <= left <= box[0] < box[2] <= right <= 640
    assert 0 <= top <= box[1] < box[3] <= bottom <= 480
