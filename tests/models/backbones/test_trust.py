"""What a checkpoint stores of a foreign backbone, and what it takes to open it."""

import shutil
from pathlib import Path

import pytest
import torch

from dino_extend import DinoExtendError, inspect, load, remap
from dino_extend.checkpoint.detector import build_detector, checkpoint_of, contradictions
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.models.architecture import ForeignConfig
from dino_extend.models.backbones.trust import swaps
from dino_extend.spec import ModelSpec
from tests.models.backbones.samples import TINY_TIMM
from tests.tao_cases import tiny_checkpoint
from tests.training.runs import images

FORMAT_1 = {
    "format_version",
    "classes",
    "untrained_rows",
    "preprocessing",
    "source_fingerprint",
    "settings",
    "branches",
}


def save(detector, path):
    save_checkpoint(checkpoint_of(detector, None, Metadata(tuple(detector.classes))), path)
    return path


def edit(path, **changes):
    contents = torch.load(path, weights_only=True)
    contents["dino_extend"]["backbone"] |= changes
    torch.save(contents, path)


@pytest.fixture
def own(detector_with, mine, tmp_path):
    detector = detector_with(f"{mine}:Steps", backbone_args={"width": 5})
    return detector, save(detector, tmp_path / "own.pth")


def test_only_a_foreign_backbone_needs_format_2(own, tmp_path):
    built_in = torch.load(tiny_checkpoint(tmp_path / "fan.pth"), weights_only=True)["dino_extend"]
    assert built_in.keys() == FORMAT_1 and built_in["format_version"] == 1
    assert torch.load(own[1], weights_only=True)["dino_extend"]["format_version"] == 2


def test_the_stored_name_is_shown_but_never_run(own, mine):
    Path(mine).write_text("raise SystemExit('imported')")
    assert "mine.py:Steps" in str(inspect(own[1])) and inspect(own[1]).architecture["loads in TAO"] == "no"
    grown = remap(own[1], "Dog")
    assert "model.backbone=YOUR_BACKBONE" in str(grown)
    with pytest.raises(DinoExtendError, match="never happens unasked") as refusal:
        load(grown.output)
    assert f"model.backbone={mine}:Steps" in str(refusal.value)


def test_the_named_file_is_opened_wherever_it_is_now(own, mine, tmp_path):
    moved = shutil.move(mine, tmp_path / "renamed.py")
    with torch.no_grad():
        torch.testing.assert_close(load(own[1], backbone=f"{moved}:Steps")(images()), own[0](images()), atol=0, rtol=0)


@pytest.mark.parametrize(("changes", "what"), [({"width": 6}, "the tensor"), ({"width": 5, "form": "dict"}, "the map")])
def test_code_that_now_makes_another_backbone_is_noticed(own, mine, changes, what):
    edit(own[1], arguments=changes)
    with pytest.raises(DinoExtendError, match=f"does not make the backbone.*differ in {what}"):
        load(own[1], backbone=f"{mine}:Steps")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "timm:local-dir:folder"}, "not among the models of timm"),
        ({"arguments": {"pretrained_cfg_overlay": {"file": "other.pth"}}}, "only numbers"),
        ({"source": "net.keras"}, "never happens unasked"),
        ({"maps": []}, "damaged"),
    ],
)
def test_a_stored_name_opens_only_timms_own_models(detector_with, tmp_path, changes, message):
    path = save(detector_with(TINY_TIMM), tmp_path / "timm.pth")
    edit(path, **changes)
    with pytest.raises(DinoExtendError, match=message):
        load(path)


def test_a_backbone_key_reaches_the_checkpoints_backbone_or_gets_a_note(detector_with, tmp_path):
    stored = open_checkpoint(save(detector_with(TINY_TIMM, backbone_preprocessing="caffe"), tmp_path / "timm.pth"))
    rebuilt = build_detector(stored, ModelSpec(backbone_args={"drop_path_rate": 0.2}))
    assert any(getattr(part, "drop_prob", 0) for part in rebuilt.backbone.modules())
    assert contradictions(stored, ModelSpec(backbone_preprocessing="caffe")) == []
    for checkpoint in (stored, open_checkpoint(tiny_checkpoint(tmp_path / "fan.pth"))):
        [note] = contradictions(checkpoint, ModelSpec(backbone_preprocessing="tf"))
        assert note.startswith("model.backbone_preprocessing is tf") and "model.swap_backbone" in note


@pytest.mark.parametrize(
    ("stored", "keys", "expected"),
    [
        (None, {"backbone": "fan_tiny"}, False),
        (None, {"backbone": "fan_tiny", "swap_backbone": True}, True),
        (None, {"backbone": "timm:resnet18"}, True),
        ("timm:resnet18.a1_in1k", {"backbone": "timm:resnet18"}, False),
        ("timm:resnet18.a1_in1k", {"backbone": "timm:resnet18.tv_in1k"}, True),
        ("timm:resnet18.a1_in1k", {"backbone": "resnet_50"}, False),
        ("/a/mine.py:make", {"backbone": "/b/mine.py:make"}, False),
        ("/a/mine.py:make", {"backbone": "/b/mine.py:make", "old_backbone": "/a/mine.py:make"}, True),
        ("/a/mine.py:make", {"backbone": "/b/new.py:make", "old_backbone": "/b/new.py:make"}, False),
        ("nets.small:make", {"backbone": "nets.small.make"}, False),
        ("/a/net.h5", {"backbone": "/a/other.h5", "old_backbone": "/b/net.h5"}, True),
    ],
)
def test_when_training_swaps(stored, keys, expected):
    assert swaps(stored and ForeignConfig(stored, {}, ()), ModelSpec(**keys)) is expected
