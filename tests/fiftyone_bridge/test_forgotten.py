import numpy as np
import pytest

from dino_extend.data.image_set import Coverage, ImageSet
from dino_extend.evaluation.detections import Detections
from dino_extend.fiftyone_bridge.forgotten import forgotten_objects

HERE, THERE = [0, 0, 10, 10], [50, 50, 60, 60]


def seen(score, *boxes):
    return Detections(np.array(boxes, np.float32), np.full(len(boxes), score), np.zeros(len(boxes), int))


@pytest.mark.parametrize(
    ("coverage", "before", "after", "forgotten"),
    [
        (Coverage.COMPLETE, 0.9, 0.2, [HERE]),
        (Coverage.INCOMPLETE, 0.9, 0.2, [HERE, THERE]),
        (Coverage.INCOMPLETE, 0.9, 0.35, []),
        (Coverage.INCOMPLETE, 0.35, 0.2, []),
    ],
)
def test_an_unboxed_detection_counts_only_where_labels_are_lacking(coverage, before, after, forgotten):
    columns = ([b"a.jpg"], [[100, 100]], [[coverage]], [0, 1], [HERE], [0], [False])
    images = ImageSet(*map(np.array, columns))
    lost = forgotten_objects(images, 0, seen(before, HERE, THERE), seen(after, HERE, THERE), [])
    assert lost.boxes.tolist() == forgotten
