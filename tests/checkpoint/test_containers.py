import argparse

import pytest
import torch

from dino_extend import DinoExtendError, inspect, remap
from dino_extend.checkpoint.containers import find_container
from dino_extend.checkpoint.store import open_checkpoint
from tests.checkpoint.samples import dino_weights, mmdetection_weights, save

WEIGHTS, OTHER = dino_weights(prefix="model.model."), dino_weights(prefix="model.model.", seed=1)
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(3)}}}
FILES = {
    **{key: {key: WEIGHTS} for key in ("ema_model", "ema_state_dict", "model_ema", "module", "net", "weights")},
    "nested": {"model": {"state_dict": WEIGHTS, "optimizer": OPTIMIZER}},
    "an average with a counter": {"model": None, "ema": {"module": WEIGHTS, "updates": 9}},
    "beside an empty state_dict": {"state_dict": {}, "ema": WEIGHTS},
    "beside a name under state_dict": {"state_dict": "dino", "ema": WEIGHTS},
    "beside a loss's tensors": {"state_dict": {"criterion.weight": torch.ones(2)}, "ema": WEIGHTS},
    "beside a loose tensor": {"best_ap": torch.tensor(0.5), "net": WEIGHTS, "optimizer": OPTIMIZER},
    "in a callback": {"callbacks": {"EMA": {"averaged": WEIGHTS}}},
    "in a tuple": (WEIGHTS, OPTIMIZER, 12),
    "twice": {"last": WEIGHTS, "best": dict(WEIGHTS)},
    "with an average": {"ema": OTHER, "net": WEIGHTS},
    "in a usual place and another": {"net": OTHER, "state_dict": WEIGHTS},
}


@pytest.mark.parametrize("case", FILES)
def test_the_weights_are_found_and_written_where_their_framework_looks(tmp_path, case):
    source = save(tmp_path / "a.pth", FILES[case])
    written = torch.load(remap(source, classes="peoplenet").output, weights_only=True)
    torch.testing.assert_close(written["state_dict"], WEIGHTS, rtol=0, atol=0)
    assert "optimizer" not in written


def test_the_only_copy_is_not_written_twice(tmp_path):
    written = torch.load(remap(save(tmp_path / "a.pth", FILES["net"]), "Bat").output, weights_only=True)
    assert [key for key, value in written.items() if isinstance(value, dict)] == ["state_dict", "dino_extend"]


def test_ideas_average_keeps_its_family_and_settings(tmp_path):
    contents = {"ema_model": dino_weights(prefix="module."), "args": argparse.Namespace(nheads=4)}
    opened = open_checkpoint(remap(save(tmp_path / "a.pth", contents), "Bat").output)
    assert (opened.layout.name, opened.metadata.settings["num_heads"], opened.num_classes) == ("idea", 4, 5)


def test_names_beside_nested_weights_are_read(tmp_path):
    inner = {"ema_state_dict": mmdetection_weights(2, "module."), "meta": {"CLASSES": ["cat", "dog"]}}
    assert inspect(save(tmp_path / "a.pth", {"checkpoint": inner})).classes == ("cat", "dog")


def test_with_no_mark_to_go_by_the_large_dictionary_is_taken(tmp_path):
    contents = {"state_dict": {"scale": torch.ones(1)}, "state_dict_ema": WEIGHTS, "optimizer": OPTIMIZER}
    assert find_container(contents, tmp_path).name == "state_dict_ema"


def test_different_copies_are_not_chosen_between(tmp_path):
    with pytest.raises(DinoExtendError, match=r"a\.pth holds different weights under student, teacher"):
        open_checkpoint(save(tmp_path / "a.pth", {"student": WEIGHTS, "teacher": OTHER}))
