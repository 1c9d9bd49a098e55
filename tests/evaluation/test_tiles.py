import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from dino_extend import DinoExtendError, load
from dino_extend.core.detections import Detections
from dino_extend.evaluation.tiles import Tiling
from dino_extend.toy import DETECTOR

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


def test_no_box_is_inverted_whatever_the_tiles_hold():
    random, windows = np.random.default_rng(0), TILING.windows(*SIZE)
    for _ in range(20):
        found = []
        for left, top, right, bottom in windows:
            corners = np.sort(random.uniform(-0.3, 1.3, (100, 2, 2)).clip(0, 1), axis=1) * [right - left, bottom - top]
            found.append(
                Detections(np.float32(corners.reshape(-1, 4)), random.random(100, np.float32), np.ones(100, int))
            )
        boxes = TILING.merge(windows, found).boxes
        assert (boxes[:, 2:] >= boxes[:, :2]).all()


@pytest.mark.parametrize(
    ("box", "label", "large_score", "is_kept"),
    [
        pytest.param([20, 20, 70, 70], 1, 0.8, False, id="a corner"),
        pytest.param([70, 30, 100, 60], 1, 0.8, False, id="cut by its tile"),
        pytest.param([30, 30, 100, 70], 2, 0.8, False, id="a cut piece that is taken for another class"),
        pytest.param([30, 30, 60, 60], 1, 0.8, True, id="a small object in front"),
        pytest.param([20, 20, 70, 70], 2, 0.8, True, id="another class in front"),
        pytest.param([20, 20, 70, 70], 1, 0.3, True, id="in a doubtful box"),
    ],
)
def test_pieces_of_a_large_object_are_dropped_and_objects_in_front_of_it_kept(box, label, large_score, is_kept):
    windows, large = TILING.windows(*SIZE), [20, 20, 200, 160]
    found = [Detections.empty()] * len(windows)
    found[0] = Detections(np.float32([large]), np.float32([large_score]), np.array([1]))
    found[1] = Detections(np.float32([box]), np.float32([0.9]), np.array([label]))
    assert TILING.merge(windows, found).boxes.tolist() == [box] * is_kept + [large]


def test_a_real_model_finds_a_large_square_once():
    boxes, scene = (
        [[60, 60, 130, 130], [330, 300, 690, 660], [860, 850, 930, 920]],
        Image.new("RGB", (1024, 1024), "#1b1e28"),
    )
    for box in boxes:
        ImageDraw.Draw(scene).rectangle(box, "#f0a064")
    np.testing.assert_allclose(sorted(load(DETECTOR).predict(scene, tile_size=256).boxes.tolist()), boxes, atol=10)


def test_too_many_tiles_are_refused_before_any_image_is_run(tmp_path):
    Image.new("1", (4000, 3000)).save(tmp_path / "large.png")
    model, passes = load(DETECTOR), []
    model.register_forward_hook(lambda *_: passes.append(1))
    with pytest.raises(DinoExtendError, match=r"large\.png \(4000 x 3000\) would have 18,252 tiles.* limit is 2,500"):
        model.predict([Image.new("RGB", (64, 64)), tmp_path / "large.png"], tile_size=32)
    assert not passes


def test_nms_drops_only_duplicates_of_the_same_class():
    boxes = np.array([[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9], [5, 0, 15, 10]], np.float32)
    found = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6], np.float32), np.array([1, 1, 2, 1]))
    assert found.nms(0.5).scores.tolist() == pytest.approx([0.9, 0.7, 0.6])
    assert len(Detections.empty().nms(0.5)) == 0
