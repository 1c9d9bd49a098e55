import pytest

from dino_extend import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.prepare.size_probe import SCREENING_SIZE, probe_size
from tests.evaluation.scenes import LEFT, MIDDLE, found, image_set

CLASSES = ["BG", "Old", "New"]
LABELLED = image_set([[(1, LEFT), (1, MIDDLE)]] * 20, 3)
UNLABELLED = image_set([[(2, LEFT)]] * 20, 3)


def probe(low, high, start, sets=(LABELLED,), score=0.9, class_id=1):
    """Of a model that works at short sides from `low` to `high`. Also returns the side of each forward pass."""
    passes = []

    def detect(paths, size):
        passes.extend([size.short_side] * len(paths))
        works = low <= size.short_side <= high
        return [found((class_id, LEFT, score), (class_id, MIDDLE, score)) if works else found()] * len(paths)

    return probe_size(detect, sets, CLASSES, [0, 1], Preprocessing().with_short_side(start)), passes


@pytest.mark.parametrize(("images", "by_ap"), [(LABELLED, True), (UNLABELLED, False)])
@pytest.mark.parametrize(("low", "high", "start", "best"), [(224, 320, 800, 256), (448, 640, 378, 544)])
def test_it_finds_the_middle_of_the_sizes_that_work(images, by_ap, low, high, start, best):
    result, passes = probe(low, high, start, [images])
    assert (result.best.short_side, result.by_ap) == (best, by_ap)
    assert passes.count(start) == SCREENING_SIZE
    assert f"at short side {best}, and 0.0 at short side {start}" in str(result)


def test_a_size_that_works_is_kept_after_the_screening():
    result, passes = probe(400, 900, 800)
    assert result.best == Preprocessing()
    assert max(passes) == 800 and passes.count(448) == SCREENING_SIZE


@pytest.mark.parametrize("change", [{"score": 0.55}, {"class_id": 0}, {"class_id": 2}, {"sets": []}])
def test_weak_detections_and_other_classes_are_no_evidence(change):
    assert probe(224, 320, 800, **{"sets": [UNLABELLED]} | change)[0] is None


def test_labels_come_before_confidence():
    assert probe(224, 320, 800, [UNLABELLED, LABELLED])[0].by_ap


def test_a_model_that_cannot_run_gives_no_evidence():
    def detect(paths, size):
        raise DinoExtendError("The model ran out of memory.")

    assert probe_size(detect, [LABELLED], CLASSES, [1], Preprocessing()) is None
