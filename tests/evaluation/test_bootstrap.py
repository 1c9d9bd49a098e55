import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation import bootstrap, comparison
from dino_extend.evaluation.bootstrap import WeightedAp, resamples
from dino_extend.evaluation.comparison import compare_detections
from dino_extend.evaluation.matching import Matches
from dino_extend.evaluation.metrics import score
from tests.evaluation.scenes import LEFT, found, image_set

CLASSES, IMAGES = ["BG", "Cat", "Dog", "Fox"], 6


def random_scene(seed, models=1):
    """Images with crowds, empty ones and one that is unlabelled for Cat, and each model's detections."""
    random = np.random.default_rng(seed)
    objects, detections = [], [[] for _ in range(models)]
    for _ in range(IMAGES):
        corners = random.integers(10, 40, (random.integers(6), 2))
        boxes = np.hstack([corners, corners + random.integers(10, 40, corners.shape)])
        objects.append([(int(random.integers(1, 4)), box, *["crowd"] * (random.random() < 0.2)) for box in boxes])
        for each in detections:
            guesses = [entry for entry in objects[-1] for _ in range(random.integers(4))] + [(1, LEFT), (2, LEFT)]
            each.append(found(*((id_, box + random.normal(0, 2, 4), random.random()) for id_, box, *_ in guesses)))
    images = image_set(objects, 4)
    images.coverage[0, 1] = Coverage.UNLABELLED
    return images, *detections


def oracle(images, detections, weights):
    """pycocotools' AP by class, on a set in which the images are really repeated."""
    drawn = np.repeat(np.arange(len(images)), weights.astype(int))
    scores = score(images.select(drawn), [detections[index] for index in drawn], CLASSES)
    return np.array([entry.ap for entry in scores.per_class], dtype=float)


@given(st.integers(0, 10_000))
def test_weights_of_one_give_the_reported_ap_and_a_resample_gives_that_of_repeated_images(seed):
    images, detections = random_scene(seed)
    weights = np.array([np.ones(IMAGES), np.random.default_rng(seed).multinomial(IMAGES, [1 / IMAGES] * IMAGES)])
    expected = oracle(images, detections, weights[1])
    for entry, resampled in zip(score(images, detections, CLASSES).per_class, expected, strict=True):
        if entry.boxes:
            ap = WeightedAp(entry.matches, IMAGES)(weights)
            assert ap == pytest.approx([entry.ap, resampled], abs=1e-12, nan_ok=True)


def test_tied_scores_rank_as_in_coco_and_no_detections_score_zero():
    images = image_set([[], [(1, LEFT)], [(1, LEFT), (2, LEFT)], []], 4)
    _, cat, dog, _ = score(images, [found((1, LEFT, 0.5))] * 4, CLASSES).per_class
    assert [WeightedAp(entry.matches, 4)(np.ones((1, 4)))[0] for entry in (cat, dog)] == pytest.approx([cat.ap, 0])


def test_the_intervals_are_percentiles_of_the_oracles_paired_changes(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 20)
    images, before, after = random_scene(3, models=2)
    then, now = (np.array([oracle(images, side, w) for w in next(resamples(IMAGES, 20))]) for side in (before, after))
    intervals = compare_detections(images, CLASSES, before, after, [1, 2]).intervals

    def expected(values):
        return pytest.approx(np.nanpercentile(100 * values, [2.5, 97.5]))

    assert intervals.per_class[1] == expected((now - then)[:, 1])
    assert intervals.old_mean == expected(np.nanmean((now - then)[:, 1:3], axis=1))
    assert intervals.new_mean == intervals.per_class[3] == expected(now[:, 3])
    assert intervals.old_mean.low < intervals.old_mean.high


def test_identical_detections_give_exactly_zero():
    images, detections = random_scene(3)
    intervals = compare_detections(images, CLASSES, detections, detections, [1, 2, 3]).intervals
    assert [*intervals.per_class.values(), intervals.old_mean] == [(0, 0)] * 4
    assert intervals.new_mean is None


def test_the_intervals_are_seeded_and_do_not_depend_on_the_memory_limit(monkeypatch):
    images, before, after = random_scene(3, models=2)
    whole = compare_detections(images, CLASSES, before, after, [1, 2]).intervals
    monkeypatch.setattr(bootstrap, "MAX_CELLS", 2000)
    assert compare_detections(images, CLASSES, before, after, [1, 2]).intervals == whole


def test_nothing_is_resampled_until_a_result_is_shown_and_then_only_once(monkeypatch):
    calls = []
    monkeypatch.setattr(comparison, "bootstrap", lambda *given: calls.append(given) or bootstrap.bootstrap(*given))
    images, before, after = random_scene(3, models=2)
    compared = compare_detections(images, CLASSES, before, after, [1, 2])
    assert None not in (compared.selection_score, compared.worst_drop, compared.means()["mAP"]) and not calls
    assert str(compared) and compared.to_json() and len(calls) == 1


def test_memory_does_not_grow_with_resamples_times_images(monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_CELLS", 2**16)
    count, owners = 5000, np.arange(5000)
    hits = np.tile(owners % 100 == 0, (10, 1))
    matches = {1: Matches(np.linspace(1, 0, count), owners, hits, np.zeros_like(hits), owners[::50])}
    tracemalloc.start()
    try:
        assert bootstrap.bootstrap(count, {}, matches).new_mean.low > 0
        assert tracemalloc.get_traced_memory()[1] < 8 * count * bootstrap.RESAMPLES / 10
    finally:
        tracemalloc.stop()
