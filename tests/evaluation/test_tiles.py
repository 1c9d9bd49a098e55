import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dino_extend.core.detections import Detections
from dino_extend.evaluation.tiles import Tiling

TILING, SIZE = Tiling((100, 100), 0.2), (260, 180)


def seen_through(window, objects):
    """What a faultless detector gives: the visible part of each object, in the window's pixels."""
    boxes = np.array(objects, np.float32).clip(window[:2] * 2, window[2:] * 2) - np.float32(window[:2] * 2)
    found = Detections(boxes.astype(np.float32), np.full(len(boxes), 0.9, np.float32), np.ones(len(boxes), np.int64))
    return found[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def merged(objects, *, whole_sees=False):
    windows = TILING.windows(*SIZE)
    found = [seen_through(window, objects) for window in windows]
    return TILING.merge(windows, found if whole_sees else [Detections.empty(), *found[1:]])


@given(st.integers(1, 500), st.integers(32, 200), st.floats(0, 0.9))
def test_tiles_cover_the_image_and_overlap_as_asked(width, side, overlap):
    windows = Tiling((side, 40), overlap).windows(width, 30)
    assert windows[0] == (0, 0, width, 30)
    assert (len(windows) == 1) == (width <= side)
    lefts, _, rights, _ = np.array(windows[1:] or windows).T
    assert (lefts[0], rights[-1], set(rights - lefts)) == (0, width, {min(side, width)})
    assert (rights[:-1] - lefts[1:] >= overlap * side - 1).all()


@pytest.mark.parametrize("whole_sees", [False, True])
@pytest.mark.parametrize(
    "box",
    [
        pytest.param([10, 10, 25, 25], id="in one tile"),
        pytest.param([84, 84, 96, 96], id="in four tiles"),
        pytest.param([95, 10, 130, 40], id="cut by one tile"),
        pytest.param([60, 60, 120, 120], id="cut by four tiles"),
        pytest.param([0, 20, 250, 50], id="longer than two tiles"),
    ],
)
def test_an_object_gives_one_whole_box(box, whole_sees):
    assert merged([box], whole_sees=whole_sees).boxes.tolist() == [box]


def test_neighbours_in_a_crowd_stay_apart():
    crowd = [[82, 10, 96, 50], [84, 12, 98, 52]]
    assert sorted(merged(crowd, whole_sees=True).boxes.tolist()) == crowd


def test_the_whole_image_adds_only_large_objects():
    windows, large = TILING.windows(*SIZE), [10, 10, 200, 150]
    found = [seen_through(windows[0], [large, [5, 5, 15, 15]]), *[Detections.empty()] * (len(windows) - 1)]
    assert TILING.merge(windows, found).boxes.tolist() == [large]


def test_nms_drops_only_duplicates_of_the_same_class():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9], [5, 0, 15, 10]], np.float32)
    found = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6], np.float32), np.array([1, 1, 2, 1]))
    assert found.nms(0.5).scores.tolist() == pytest.approx([0.9, 0.7, 0.6])
    assert len(Detections.empty().nms(0.5)) == 0
