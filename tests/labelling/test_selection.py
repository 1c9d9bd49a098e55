import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.labelling.selection import best_scores, derive_threshold, select_labels


def found(*entries):
    boxes, labels, scores = zip(*entries, strict=True)
    return Detections(np.array(boxes, np.float32), np.array(scores, np.float32), np.array(labels))


def selected(*entries):
    """The scores of the labels and of the ignore regions, in hundredths, at thresholds of 0.2."""
    no_boxes = np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, bool)
    image = ImageSet(np.array([b"a.jpg"]), np.array([[100, 100]]), np.zeros((1, 2)), np.zeros(2, int), *no_boxes)
    labels = select_labels(image, [found(*entries)], [0.2, 0.2])
    return tuple((100 * kind[0].scores).round().tolist() for kind in (labels.confident, labels.uncertain))


def test_a_threshold_follows_its_own_class_down_to_a_floor():
    box = [0, 0, 9, 9]
    best = best_scores([found((box, 0, 0.6), (box, 1, 0.5)), found((box, 0, 0.8), (box, 2, 0.05))], 4)
    assert [derive_threshold(score, 0.25) for score in best] == [0.2, 0.125, 0.1, 0.1]


def test_weak_boxes_are_ignore_regions_and_the_weakest_are_background():
    assert selected(([0, 0, 9, 9], 0, 0.3), ([20, 0, 29, 9], 0, 0.09), ([40, 0, 49, 9], 0, 0.07)) == ([30], [9])


def test_an_object_gets_one_label():
    whole, part, group, neighbour = [0, 0, 40, 40], [0, 0, 20, 20], [0, 0, 100, 40], [60, 0, 100, 40]
    assert selected((whole, 0, 0.6), (group, 0, 0.5), (neighbour, 0, 0.4), (part, 0, 0.1)) == ([60, 40], [50])
    assert selected((whole, 0, 0.6), (whole, 1, 0.5)) == ([60], [50])
    assert selected((whole, 0, 0.6), (part, 1, 0.4)) == ([60, 40], [])
