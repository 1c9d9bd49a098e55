import numpy as np

from dino_extend.core.detections import Detections
from dino_extend.data.image_set import ImageSet
from dino_extend.labelling.selection import best_scores, derive_threshold, select_labels, whole_objects


def found(*entries):
    boxes, labels, scores = zip(*entries, strict=True)
    return Detections(np.array(boxes, np.float32), np.array(scores, np.float32), np.array(labels))


def selected(*entries, by_name=False):
    """The scores of the labels and of the ignore regions, in hundredths, at thresholds of 0.2."""
    no_boxes = np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, bool)
    image = ImageSet(np.array([b"a.jpg"]), np.array([[100, 100]]), np.zeros((1, 2)), np.zeros(2, int), *no_boxes)
    detections = whole_objects(found(*entries), [0.2, 0.2]) if by_name else found(*entries)
    labels = select_labels(image, [detections], [0.2, 0.2])
    return tuple((100 * kind[0].scores).round().tolist() for kind in (labels.confident, labels.uncertain))


def test_a_threshold_follows_its_own_class_down_to_a_floor():
    box = [0, 0, 9, 9]
    best = best_scores([found((box, 0, 0.6), (box, 1, 0.5)), found((box, 0, 0.8), (box, 2, 0.05))], 4)
    assert [derive_threshold(score, 0.25) for score in best] == [0.2, 0.125, 0.1, 0.1]


def test_weak_boxes_are_ignore_regions_and_the_weakest_are_background():
    assert selected(([0, 0, 9, 9], 0, 0.3), ([20, 0, 29, 9], 0, 0.09), ([40, 0, 49, 9], 0, 0.07)) == ([30], [9])


def test_a_label_by_name_leaves_look_alikes_as_background():
    entries = ([0, 0, 9, 9], 0, 0.3), ([20, 0, 29, 9], 0, 0.15), ([40, 0, 49, 9], 0, 0.13)
    assert selected(*entries, by_name=True) == ([30], [15])


WHOLE, NEIGHBOUR, GROUP = [0, 0, 40, 40], [60, 0, 100, 40], [0, 0, 100, 40]
HEAD, TAIL = [0, 0, 20, 20], [20, 20, 40, 40]


def test_a_group_gives_way_to_its_members_even_if_it_scores_higher():
    assert selected((GROUP, 0, 0.7), (WHOLE, 0, 0.4), (NEIGHBOUR, 0, 0.3), by_name=True) == ([40, 30], [])


def test_an_object_gets_one_label():
    assert selected((WHOLE, 0, 0.6), (HEAD, 0, 0.5), by_name=True) == ([60], [])
    assert selected((WHOLE, 0, 0.8), (HEAD, 0, 0.21), (TAIL, 0, 0.2), by_name=True) == ([80], [])
    assert selected((WHOLE, 0, 0.6), (WHOLE, 1, 0.5), by_name=True) == ([60], [50])
    assert selected((WHOLE, 0, 0.6), (HEAD, 1, 0.4), by_name=True) == ([60, 40], [])


def test_a_trained_model_keeps_an_object_in_front_of_another():
    assert selected((WHOLE, 0, 0.6), (HEAD, 0, 0.5)) == ([60, 50], [])
