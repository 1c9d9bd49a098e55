from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dino_extend.core.detections import coco_boxes
from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.matching import overlaps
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
    assert str(scores).splitlines()[-1] == "AP is not measured for the classes without boxes: Dog."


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


@given(st.integers(0, 10_000))
def test_each_class_equals_pycocotools_with_ties_crowds_gaps_and_over_100_detections(seed):
    random = np.random.default_rng(seed)

    def entries(most, last):
        """On a coarse grid, so that overlaps tie and fall exactly on the thresholds. Some have no area."""
        corners = random.integers(0, 3, (random.integers(most), 2))
        boxes = np.hstack([corners, corners + random.choice([0, 3, 4, 4, 5, 5], corners.shape)])
        return [(random.choice(3, p=[0.7, 0.2, 0.1]), box, *last()) for box in boxes]

    images = image_set([entries(9, lambda: ["crowd"] * (random.random() < 0.15)) for _ in range(4)], 3)
    images.coverage[random.random(images.coverage.shape) < 0.2] = Coverage.UNLABELLED
    detections = [found(*entries(most, lambda: [random.integers(1, 9) / 8])) for most in (250, 1, 8, 30)]
    truth = zip(images.owners(), images.class_ids, coco_boxes(images.boxes), images.crowd, strict=True)
    results = [
        (index, label, box, 0, confidence)
        for index, each in enumerate(detections)
        for label, box, confidence in zip(each.labels, coco_boxes(each.boxes), each.scores, strict=True)
    ]
    sides = as_coco(truth, len(images)), as_coco(results, len(images))
    for class_id, entry in enumerate(score(images, detections, ["A", "B", "C"]).per_class):
        oracle = COCOeval(*sides, "bbox")
        oracle.params.catIds, oracle.params.imgIds = [class_id], np.flatnonzero(images.coverage[:, class_id]).tolist()
        oracle.params.areaRng = oracle.params.areaRng[:1]
        oracle.evaluate(), oracle.accumulate()
        precision = oracle.eval["precision"][:, :, 0, 0, -1]
        assert (-1 if entry.ap is None else entry.ap) == pytest.approx(precision.mean(), abs=1e-12)
        assert entry.ap is None or entry.curve == pytest.approx(precision[0], abs=1e-12)


def as_coco(rows, image_count):
    coco, keys = COCO(), ("image_id", "category_id", "bbox", "iscrowd", "score")
    annotations = [{"id": n, "area": 1, **dict(zip(keys, row, strict=False))} for n, row in enumerate(rows, 1)]
    coco.dataset = {"images": [{"id": n} for n in range(image_count)], "categories": [], "annotations": annotations}
    coco.createIndex()
    return coco


def test_boxes_that_are_stored_column_by_column_score_the_same():
    images, detections = image_set([[(1, LEFT), (1, RIGHT)]], 3), found((1, RIGHT, 0.9), (1, LEFT, 0.8))
    transposed = replace(detections, boxes=np.asfortranarray(detections.boxes))
    assert overlaps(transposed.boxes, images.boxes).tolist() == [[0, 1], [1, 0]]
    assert score(images, [transposed], CLASSES).mAP == 1
