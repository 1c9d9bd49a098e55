from dataclasses import replace

import pytest
from dino_extend.evaluation.old_weights import has_same_old_weights

from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows, with_names
from tests.tao_cases import tiny_checkpoint


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return open_checkpoint(tiny_checkpoint(tmp_path_factory.mktemp("old") / "old.pth", ["BG", "Cat", "Dog"]))


def extended(checkpoint, name, depth=None):
    """With a branch of that depth, or else with an ordinary class."""
    remapped = add_classes(checkpoint, [name])
    detector = build_detector(remapped)
    detector = detector.with_branch(remapped.metadata.untrained_rows, depth) if depth else detector
    return checkpoint_of(detector, remapped, Metadata(remapped.metadata.classes))


@pytest.mark.parametrize("depth", ["decoder", "backbone"])
def test_branches_leave_the_old_weights_the_same(old, depth):
    once = extended(old, "Fox", depth)
    twice = extended(once, "Owl", depth)
    pairs = [(old, old), (old, once), (add_classes(old, ["Fox"]), once), (once, twice), (old, twice)]
    assert all(has_same_old_weights(*pair) for pair in pairs)


def test_anything_else_does_not(old):
    new = extended(old, "Fox", "decoder")
    key = next(key for key in old.tensors if "encoder" in key and key.endswith("weight"))
    others = {
        "no branch": extended(old, "Fox"),
        "a changed tensor": replace(new, tensors=new.tensors | {key: new.tensors[key] * 1.001}),
        "swapped names": with_names(new, ["BG", "Dog", "Cat", "Fox"]),
        "a dropped class": drop_rows(old, [2]),
        "a setting": replace(new, metadata=replace(new.metadata, settings=new.metadata.settings | {"num_heads": 4})),
    }
    assert [name for name, other in others.items() if has_same_old_weights(old, other)] == []
