import numpy as np
import pytest

from dino_extend.core.preprocessing import Preprocessing
from dino_extend.scaffold.draft import size_keys


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([[320, 240], [240, 320], [0, 0], [4000, 3000]], (240, 400)), ([[1242, 375]], (375, 1242))],
)
def test_small_images_keep_their_size(sizes, expected):
    keys = size_keys(None, np.array(sizes))
    assert (keys["test_random_resize"], keys["random_resize_max_size"]) == expected
    assert expected[0] in keys["scales"]


@pytest.mark.parametrize("sizes", [[[1920, 1080]], [[0, 0]]])
def test_large_or_unreadable_images_get_taos_defaults(sizes):
    assert size_keys(None, np.array(sizes)) == {}


@pytest.mark.parametrize("stored", [Preprocessing(short_side=240), Preprocessing(stretch_to=(320, 240))])
def test_a_stored_size_sets_the_training_scales_and_is_not_overridden(stored):
    keys = size_keys(stored, np.array([[1920, 1080]]))
    assert keys["scales"] == [208, 224, 240, 256]
    assert "test_random_resize" not in keys
