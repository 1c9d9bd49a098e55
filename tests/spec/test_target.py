import pytest

from dino_extend.core.errors import DinoExtendError
from dino_extend.spec import load_spec

KEY = "dataset.augmentation.transforms"
SPEC = """
dataset:
  augmentation:
    test_random_resize: 320
    transforms:
      - _target_: not_installed.Outer
        p: 0.5
        small: 1e-3
        scale: (0.5, 1)
        flag: no
        nothing: null
        code: 007
        version: "1"
        size: ["${dataset.augmentation.test_random_resize}", 64]
        transforms:
          - {_target_: "mine.py:make", p: 1}
"""


@pytest.fixture
def path(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def test_arguments_mean_what_was_typed(path):
    (entry,) = load_spec(path).dataset.augmentation.transforms
    assert entry.target == "not_installed.Outer"
    assert entry.arguments == {
        **{"p": 0.5, "small": 0.001, "scale": [0.5, 1], "flag": False, "nothing": None, "code": "007", "version": "1"},
        "size": [320, 64],
        "transforms": [{"_target_": f"{path.parent / 'mine.py'}:make", "p": 1}],
    }
    assert [key for key, _ in entry.walk("first")] == ["first", "first.transforms.0"]


def test_an_entry_survives_being_saved_elsewhere(path):
    spec, copy = load_spec(path), path.parent / "elsewhere" / "spec.yaml"
    copy.parent.mkdir()
    copy.write_text(spec.to_yaml())
    assert load_spec(copy) == spec == load_spec(spec)


def test_overrides_reach_nested_arguments(path):
    (entry,) = load_spec(path, [f"{KEY}.0.p=0.25", f"{KEY}.0.transforms.0.p=0"]).dataset.augmentation.transforms
    assert (entry.arguments["p"], entry.arguments["transforms"][0]["p"]) == (0.25, 0)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("torchvision.transforms.v2.ColorJitter", "should be `_target_: package.name`"),
        ({"target": "a.b"}, "should be `_target_: package.name`"),
        ({"_target_": None}, "_target_ should be text"),
        ({"_target_": "a.b", "dtype": int}, "dtype should be a number, text"),
    ],
)
def test_a_malformed_entry_is_named(entry, message):
    with pytest.raises(DinoExtendError, match=f"{KEY}.0: {message}"):
        load_spec({"dataset": {"augmentation": {"transforms": [entry]}}})
