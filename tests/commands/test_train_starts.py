"""What training can start from, and who can load the result."""

from argparse import Namespace
from dataclasses import replace

import pytest
import torch
import torchvision

from dino_extend import DinoExtendError, load, train
from dino_extend.checkpoint.detector import checkpoint_of
from dino_extend.checkpoint.layouts.tao import BODY
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.models.architecture import BACKBONES
from dino_extend.models.dino.detector import Dino
from tests.datasets import BAT, BOX, OLD
from tests.tao_cases import TINY_FAN, make_state_dict, tiny_architecture
from tests.tao_peer import tao_outputs
from tests.training.runs import CLASSES, NO_DETECTOR, NO_VALIDATION, changed, images, weights, write_experiment

pytestmark = pytest.mark.slow

ONE_FILE = [NO_VALIDATION, "train.keep_checkpoints=0"]


@pytest.fixture
def spec(tmp_path):
    """One step."""
    return write_experiment(tmp_path, [[(BAT, BOX)], [("Person", BOX)]])


@pytest.fixture
def small_fan(monkeypatch):
    monkeypatch.setitem(BACKBONES, "fan_tiny", TINY_FAN)
    return [*NO_DETECTOR, "model.backbone=fan_tiny"]


@pytest.fixture
def fan_classifier(spec):
    """As FAN's ImageNet weights are: with a classifier, and without what only detection adds."""
    body = {key.removeprefix(BODY): value for key, value in weights(spec.with_name("base.pth")).items() if BODY in key}
    kept = {key: value for key, value in body.items() if not key.startswith(("out_norm", "learnable_downsample"))}
    head = {"norm.weight": torch.ones(16), "head.weight": torch.ones(1000, 16), "head.bias": torch.ones(1000)}
    torch.save({"state_dict": {f"module.{key}": value for key, value in (kept | head).items()}}, spec.with_name("fan"))
    return spec.with_name("fan"), kept


def test_from_scratch(spec, small_fan, capsys):
    result = train(spec, small_fan)
    assert "all weights start random" in capsys.readouterr().err
    assert load(result.checkpoint).classes == CLASSES and not result.comparison.old
    assert all(value.any() for key, value in weights(result.checkpoint).items() if key.endswith("running_mean"))


def test_from_a_fan_classifier(spec, small_fan, fan_classifier, capsys):
    path, start = fan_classifier
    result = train(spec, [*small_fan, f"model.pretrained_backbone_path={path}", "train.freeze=[backbone.blocks]"])
    assert "random weights: learnable_downsample, out_norm1" in capsys.readouterr().err
    trained = weights(result.checkpoint)
    assert all(torch.equal(trained[BODY + key], value) for key, value in start.items() if key.startswith("blocks."))
    stem = "patch_embed.backbone.stem.0.weight"
    assert 0 < (trained[BODY + stem] - start[stem]).abs().max() < 1e-4


def test_a_backbone_of_another_kind_is_refused(spec, fan_classifier):
    with pytest.raises(DinoExtendError, match="is not a resnet_34 backbone"):
        train(spec, [*NO_DETECTOR, "model.backbone=resnet_34", f"model.pretrained_backbone_path={fan_classifier[0]}"])


def test_from_torchvisions_resnet(spec, tmp_path):
    start = torchvision.models.resnet34().state_dict()
    torch.save(start, tmp_path / "resnet.pth")
    backbone = ["model.backbone=resnet_34", f"model.pretrained_backbone_path={tmp_path / 'resnet.pth'}"]
    trained = weights(train(spec, [*NO_DETECTOR, *backbone, *ONE_FILE]).checkpoint)
    assert torch.equal(trained[f"{BODY}conv1.weight"], start["conv1.weight"])
    assert 0 < (trained[f"{BODY}layer3.0.conv1.weight"] - start["layer3.0.conv1.weight"]).abs().max() < 1e-4


def test_ideas_resnet_50_trains_resumes_and_keeps_its_layout(spec):
    base = spec.with_name("base.pth")
    detector = Dino(replace(tiny_architecture(len(OLD)), backbone=BACKBONES["resnet_50"]), OLD)
    tensors = checkpoint_of(detector, None, Metadata(tuple(OLD))).tensors
    torch.save({"model": tensors, "args": Namespace(num_classes=4, pe_temperatureH=30), "epoch": 11}, base)
    overrides = [f"model.classes=[{','.join(OLD)}]", "train.freeze=[backbone.0.body.layer4]", *ONE_FILE]
    train(spec, overrides)
    trained = train(spec, [*overrides, "train.num_epochs=2"]).checkpoint

    contents = torch.load(trained, weights_only=True)
    assert list(contents["model"]) == list(tensors) and "state_dict" not in contents
    assert open_checkpoint(trained).layout.name == "idea" and contents["global_step"] == 2
    assert f"{BODY}layer2.0.conv1.weight" in changed(base, trained)
    assert load(trained).architecture.pe_temperature_h == 30


def test_tao_loads_a_trained_file_and_agrees(spec, shared):
    torch.save({"state_dict": make_state_dict("fan_tiny_5scale")}, spec.with_name("base.pth"))
    names = f"model.classes=[{','.join(OLD)},Cat,Dog]"
    trained = train(spec, [names, "dataset.num_classes=7", *ONE_FILE]).checkpoint
    shape = {"backbone": "fan_tiny", "enc_layers": 1, "dec_layers": 2, "num_queries": 30, "num_feature_levels": 5}
    shape |= {"dim_feedforward": 512, "return_interm_indices": [0, 1, 2, 3, 4]}
    theirs = tao_outputs(trained, images(), num_classes=7, **shape)
    with torch.no_grad():
        torch.testing.assert_close(tuple(load(trained)(images())), theirs, rtol=0, atol=1e-4)
