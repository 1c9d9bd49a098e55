import pytest

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.mistakes import Box
from dino_extend.reviewing.suspects import find_suspects
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

BESIDE_LEFT, NEARLY_LEFT = (12, 0, 32, 20), (1, 1, 21, 21)


def suspects_of(labels, *detections, coverage=Coverage.COMPLETE):
    images = image_set([labels], 2)
    images.coverage[:] = coverage
    suspects = find_suspects(images, [found(*detections)])
    return [(one.kind, one.label, one.proposal and one.proposal[:2]) for one in suspects]


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        ([(0, LEFT)], [(0, NEARLY_LEFT, 0.9), (0, RIGHT, 0.3)], []),
        ([], [(0, LEFT, 0.9)], [("missing", None, (0, LEFT))]),
        ([(0, BESIDE_LEFT)], [(0, LEFT, 0.9)], [("misplaced", Box(0, BESIDE_LEFT), (0, LEFT))]),
        ([(0, LEFT)], [(1, NEARLY_LEFT, 0.9), (0, LEFT, 0.1)], [("misnamed", Box(0, LEFT), (1, LEFT))]),
        ([(0, LEFT)], [], [("spurious", Box(0, LEFT), None)]),
        # A label that the model confirms is not moved to its neighbour, nor renamed.
        ([(0, LEFT)], [(0, LEFT, 0.95), (0, BESIDE_LEFT, 0.9)], [("missing", None, (0, BESIDE_LEFT))]),
        ([(0, LEFT)], [(0, LEFT, 0.9), (1, LEFT, 0.8)], []),
        ([], [(0, LEFT, 0.9), (1, NEARLY_LEFT, 0.8)], [("missing", None, (0, LEFT))]),
        ([(0, (0, 0, 60, 40), "crowd")], [(0, MIDDLE, 0.9)], []),
    ],
)
def test_each_error_is_one_suspect_with_its_correction(labels, detections, expected):
    assert suspects_of(labels, *detections) == expected


def test_two_signs_against_a_label_outrank_a_surer_detection_that_has_none():
    suspects = suspects_of([(0, BESIDE_LEFT)], (0, RIGHT, 0.8), (0, LEFT, 0.5))
    assert [kind for kind, *_ in suspects] == ["misplaced", "missing"]


def test_a_missing_box_is_likelier_where_fainter_objects_have_a_label():
    detections = [found((0, LEFT, 0.95), (0, RIGHT, 0.75)), found((0, RIGHT, 0.7), (0, LEFT, 0.6))]
    suspects = find_suspects(image_set([[(0, LEFT)]] * 2, 2), detections)
    assert [(one.kind, one.image) for one in suspects] == [("missing", 1), ("missing", 0)]


def test_no_box_is_missing_from_labels_that_are_known_to_be_incomplete():
    assert suspects_of([(0, LEFT)], (0, LEFT, 0.9), (0, RIGHT, 0.9), coverage=Coverage.INCOMPLETE) == []
