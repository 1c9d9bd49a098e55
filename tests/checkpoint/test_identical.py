from dataclasses import replace

import pytest

from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.identical import identical_classes
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows, with_names, with_replaced_labels
from tests.add_ons import same_classes, with_add_on
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import images

BASE = {0, 1, 2}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return open_checkpoint(tiny_checkpoint(tmp_path_factory.mktemp("old") / "old.pth", ["BG", "Cat", "Dog"]))


@pytest.fixture(scope="module")
def new(old):
    return with_add_on(old, "Fox")


def with_metadata(checkpoint, **changes):
    return replace(checkpoint, metadata=replace(checkpoint.metadata, **changes))


def with_changed_tensor(checkpoint, part):
    key = next(key for key in checkpoint.tensors if part in key and key.endswith("weight"))
    return replace(checkpoint, tensors=checkpoint.tensors | {key: checkpoint.tensors[key] * 1.001})


def test_add_ons_leave_the_earlier_classes_identical(old, new):
    twice = with_add_on(new, "Owl", depth="backbone")
    for pair in [(old, old), (old, new), (add_classes(old, ["Fox"]), new), (old, twice)]:
        assert identical_classes(*pair) == BASE
    assert identical_classes(new, twice) == {*BASE, 3}


def test_a_change_to_the_base_leaves_none(old, new):
    others = {
        "a class in the base itself": with_metadata(add_classes(old, ["Fox"]), untrained_rows=()),
        "a changed tensor": with_changed_tensor(new, "encoder"),
        "a dropped class": drop_rows(old, [2]),
        "a setting": with_metadata(new, settings=new.metadata.settings | {"num_heads": 4}),
    }
    assert [name for name, other in others.items() if identical_classes(old, other)] == []
    assert identical_classes(old, with_names(new, ["BG", "Dog", "Cat", "Fox"])) == {0}


def test_a_change_to_an_add_on_leaves_the_base(new):
    (config,) = new.metadata.add_ons
    resized = with_metadata(new, add_ons=(replace(config, input_size=config.input_size.with_size(64)),))
    assert identical_classes(new, resized) == identical_classes(new, with_changed_tensor(new, "tower")) == BASE


def test_a_replaced_label_is_identical_only_while_what_replaces_it_is(old, new):
    replacing = with_replaced_labels(new, {"Fox": ["Dog"]})
    assert identical_classes(old, replacing) == {0, 1}
    assert identical_classes(new, replacing) == identical_classes(replacing, new) == {0, 1, 3}
    assert identical_classes(replacing, replacing) == {*BASE, 3}
    assert identical_classes(replacing, with_changed_tensor(replacing, "tower")) == {0, 1}


def test_a_class_that_stays_untrained_changes_none(new):
    start = add_classes(new, ["Owl"])
    continued = with_changed_tensor(start, "tower")
    assert identical_classes(start, continued) == BASE
    assert same_classes(build_detector(start), build_detector(continued), images())[:3] == ["BG", "Cat", "Dog"]
