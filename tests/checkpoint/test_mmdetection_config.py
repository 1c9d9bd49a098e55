"""The config text that MMDetection stores, as it wrote it for its standard model."""

from dataclasses import replace

import pytest

from dino_extend import inspect
from dino_extend.checkpoint.architecture import read_architecture
from dino_extend.checkpoint.detector import contradictions
from dino_extend.checkpoint.layouts.config_text import edit_config, read_config
from dino_extend.checkpoint.layouts.mmdetection import MMDetection
from dino_extend.checkpoint.layouts.mmdetection_config import updated_config
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.spec import ModelSpec
from tests.checkpoint.samples import mmdetection_weights, save
from tests.recorded_cases import case_contents, recorded

TEXT = str(recorded("mmdetection_r50")["cfg"])
RESIZE = "test_dataloader.dataset.pipeline.1"


def preprocessing(text):
    return MMDetection().stored_preprocessing({"meta": {"cfg": text}})


def test_the_text_is_never_run(tmp_path):
    marker = tmp_path / "ran"
    text = f"open({str(marker)!r}, 'w')\nmodel = dict(type='DINO', depth=open({str(marker)!r}, 'w'))"
    assert read_config(text) == {"model.type": "DINO"}
    assert not marker.exists()


@pytest.mark.parametrize("text", ["model = dict(", "\0", "a = " + "[" * 999 + "]" * 999, "a = " + "-" * 9999 + "1"])
def test_text_that_is_not_python_says_nothing(text):
    assert read_config(text) == {}


def test_an_edit_changes_only_its_value():
    text = "a = dict(name='猫', size=(\n    1,\n    2,\n), b={'c': 3})  # note\n"
    edited = edit_config(text, {"a.size": (5, 6), "a.b.c": 4, "a.name": "猫", "absent": 1})
    assert edited == "a = dict(name='猫', size=(5, 6), b={'c': 4})  # note\n"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("model.type", "DDQDETR"),
        ("model.backbone.type", "ResNeXt"),
        ("model.backbone.style", "caffe"),
        ("model.data_preprocessor.bgr_to_rgb", False),
        ("model.neck.act_cfg", {"type": "ReLU"}),
        ("model.decoder.layer_cfg.self_attn_cfg.num_heads", 4),
        ("model.positional_encoding.temperature", "hot"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, option, value):
    contents = {"state_dict": mmdetection_weights(), "meta": {"cfg": edit_config(TEXT, {option: value})}}
    assert f"{option} = {value!r}" in inspect(save(tmp_path / "a.pth", contents)).why_not_trainable


def test_preprocessing():
    assert preprocessing(TEXT) == Preprocessing()
    changes = {
        "model.data_preprocessor.mean": [127.5] * 3,
        f"{RESIZE}.scale": (640, 480),
        f"{RESIZE}.keep_ratio": False,
    }
    expected = Preprocessing(mean=(0.5,) * 3, short_side=480, max_side=640, stretch_to=(640, 480))
    assert preprocessing(edit_config(TEXT, changes)) == expected
    assert preprocessing("") is None


def test_it_follows_the_model():
    text = f"{TEXT}metainfo = dict(classes=('a', 'b', 'c'), palette=[(1, 1, 1), (2, 2, 2), (3, 3, 3)])\n"
    metadata = Metadata(tuple("abc"), preprocessing=Preprocessing())
    assert updated_config(text, metadata, 100) == text
    size = Preprocessing(std=(0.5,) * 3, short_side=256, max_side=448)
    metadata = Metadata(tuple("abcd"), preprocessing=size, settings={"pe_temperature_h": 30})
    updated = updated_config(text, metadata, 50)
    config = read_config(updated)
    assert (config["model.bbox_head.num_classes"], config["model.num_queries"]) == (4, 50)
    assert (config["metainfo.classes"], len(config["metainfo.palette"])) == (tuple("abcd"), 4)
    assert (preprocessing(updated), config["model.positional_encoding.temperature"]) == (size, 30)


def test_without_it_the_standard_config_is_assumed_with_a_notice(tmp_path):
    checkpoint = open_checkpoint(save(tmp_path / "a.pth", case_contents("mmdetection_swin")))
    assert contradictions(checkpoint, ModelSpec()) == []
    bare = replace(checkpoint, extras={}, metadata=Metadata(checkpoint.metadata.classes))
    found = read_architecture(bare)
    assert (found.pe_temperature_h, found.pe_offset, found.inverse_sigmoid_eps) == (20, 0, 1e-3)
    (notice,) = contradictions(bare, ModelSpec())
    assert "no config in meta.cfg" in notice


@pytest.mark.parametrize(
    "spellings",
    [
        {"positional_encoding=": "positional_encoding_cfg="},
        {"'BN'": "'torch.nn.modules.batchnorm.BatchNorm2d'", "'GN'": "'torch.nn.GroupNorm'"},
        {"'BN'": "nn.SyncBatchNorm", "'GN'": "GroupNorm", "'DINO'": "DINO", "'Resize'": "Resize"},
    ],
    ids=["late 2022", "class paths", "imports"],
)
def test_other_spellings_of_the_standard_config(spellings):
    text = standard = edit_config(TEXT, {f"{RESIZE}.scale": (640, 480)})
    for old, new in spellings.items():
        assert old in text
        text = text.replace(old, new)
    found, expected = (MMDetection().settings({"meta": {"cfg": each}}) for each in (text, standard))
    assert found == expected and (found["pe_temperature_h"], found["pe_offset"]) == (20, 0)
    assert preprocessing(text).short_side == 480
    updated = updated_config(text, Metadata(tuple("abc"), settings={"pe_temperature_h": 30}), 100)
    assert read_config(updated)["model.positional_encoding.temperature"] == 30
