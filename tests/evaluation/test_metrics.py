import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.metrics import score
from tests.evaluation.scenes import LEFT, MIDDLE, RIGHT, found, image_set

CLASSES = ["BG", "Cat", "Dog"]


def test_a_perfect_first_box_scores_one_and_nothing_is_printed(capsys):
    scores = score(image_set([[(1, LEFT)]], 3), [found((1, LEFT, 0.9))], CLASSES)
    assert (scores.mAP, scores.mAP50) == pytest.approx((1, 1))
    assert capsys.readouterr() == ("", "")


def test_a_class_without_boxes_is_not_measured_and_background_is_not_listed():
    scores = score(image_set([[(1, LEFT), (2, RIGHT, "crowd")]], 3), [found((2, LEFT, 0.9))], CLASSES)
    assert [(entry["name"], entry["AP"]) for entry in scores.to_json()["per_class"]] == [("Cat", 0), ("Dog", None)]
    assert str(scores).splitlines()[3].split() == ["Dog", "0", "not", "measured", "not", "measured"]


def test_no_detections_score_zero_and_no_boxes_score_nothing():
    assert score(image_set([[(1, LEFT)], []], 3), [found(), found()], CLASSES).mAP == 0
    assert score(image_set([[]], 3), [found((1, LEFT, 0.9))], CLASSES).mAP is None
    assert score(image_set([], 3), [], CLASSES).mAP is None


def test_a_detection_inside_a_crowd_is_neither_right_nor_wrong():
    images = image_set([[(1, LEFT), (1, (25, 0, 90, 60), "crowd")]], 3)
    cat = score(images, [found((1, MIDDLE, 0.9), (1, LEFT, 0.5))], CLASSES).per_class[1]
    assert (cat.boxes, cat.ap, cat.best_f1.precision) == pytest.approx((1, 1, 1))


def test_a_class_counts_only_where_it_was_labelled():
    images = image_set([[(1, LEFT)], []], 3)
    detections = [found((1, LEFT, 0.5)), found((1, LEFT, 0.9))]
    assert score(images, detections, CLASSES).mAP == pytest.approx(0.5)
    images.coverage[1, 1] = Coverage.UNLABELLED
    assert score(images, detections, CLASSES).mAP == pytest.approx(1)


def test_the_best_threshold_gives_up_a_hit_that_costs_too_many_mistakes():
    mistakes = [(1, (0, 40, 10, 50), 0.4)] * 5
    detections = found((1, LEFT, 0.9), (1, MIDDLE, 0.7), *mistakes, (1, RIGHT, 0.1))
    best = score(image_set([[(1, LEFT), (1, MIDDLE), (1, RIGHT)]], 3), [detections], CLASSES).per_class[1].best_f1
    assert (best.threshold, best.precision, best.recall) == pytest.approx((0.7, 1, 2 / 3))


@given(st.integers(0, 10_000))
def test_metrics_equal_pycocotools_with_its_own_settings(seed):
    random = np.random.default_rng(seed)
    objects, detections, truth, results = [], [], [], []
    for image in range(3):
        objects.append([])
        guesses = []
        for number in range(4):
            class_id, crowd = int(random.integers(1, 3)), bool(number and random.random() < 0.2)
            x, y, width, height = random.integers(10, 40, 4).tolist()
            objects[-1].append((class_id, (x, y, x + width, y + height), *["crowd"] * crowd))
            entry = {"image_id": image, "category_id": class_id, "bbox": [x, y, width, height], "area": width * height}
            truth.append({**entry, "id": len(truth) + 1, "iscrowd": int(crowd)})
            for shift in random.integers(0, 9, random.integers(1, 40)).tolist():
                confidence = float(np.float32(random.random()))
                guesses.append((class_id, (x + shift, y, x + shift + width, y + height), confidence))
                results.append({**entry, "bbox": [x + shift, y, width, height], "score": confidence})
        detections.append(found(*guesses))
    coco = COCO()
    images, categories = [{"id": number} for number in range(3)], [{"id": 1}, {"id": 2}]
    coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": truth}
    coco.createIndex()
    oracle = COCOeval(coco, coco.loadRes(results), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    scores = score(image_set(objects, 3), detections, CLASSES)
    assert [scores.mAP, scores.mAP50] == pytest.approx(oracle.stats[:2], abs=1e-12)
