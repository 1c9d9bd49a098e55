import pytest

from dino_extend import DinoExtendError
from dino_extend.core.preprocessing import Preprocessing


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (800, (800, 1333, None)),
        (" 240", (240, 400, None)),
        ("256,448", (256, 448, None)),
        ("448 / 256", (256, 448, None)),
        ("960 X 544", (544, 960, (960, 544))),
        ((544, 960), (544, 960, (544, 960))),
    ],
)
def test_a_size_as_users_type_it_changes_nothing_else(given, expected):
    grey = (0.5, 0.5, 0.5)
    assert Preprocessing(grey, grey, stretch_to=(64, 64)).with_size(given) == Preprocessing(grey, grey, *expected)


@pytest.mark.parametrize("given", [0, -256, 25.6, True, "", "big", "256x", "3x544x960", "256x0", 99_999, (1, 2, 3)])
def test_any_other_size_is_refused_with_examples(given):
    with pytest.raises(DinoExtendError, match=r"input size .* cannot be used.*960x544"):
        Preprocessing().with_size(given)
