import pytest

from dino_extend.data.image_set import Coverage
from dino_extend.evaluation.outcomes import forgotten_objects
from tests.evaluation.scenes import LEFT, RIGHT, found, image_set


@pytest.mark.parametrize(
    ("coverage", "before", "after", "forgotten"),
    [
        (Coverage.COMPLETE, 0.9, 0.2, [LEFT]),
        (Coverage.INCOMPLETE, 0.9, 0.2, [LEFT, RIGHT]),
        (Coverage.INCOMPLETE, 0.9, 0.35, []),
        (Coverage.INCOMPLETE, 0.35, 0.2, []),
    ],
)
def test_an_unboxed_detection_counts_only_where_labels_are_lacking(coverage, before, after, forgotten):
    images = image_set([[(0, LEFT)]], 1)
    images.coverage[:] = coverage
    old, new = ([found((0, LEFT, score), (0, RIGHT, score))] for score in (before, after))
    (lost,) = forgotten_objects(images, old, new, [])
    assert list(map(tuple, lost.boxes.tolist())) == forgotten
