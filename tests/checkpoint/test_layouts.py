import argparse
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dino_extend import DinoExtendError, inspect, remap
from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.store import file_contents, open_checkpoint
from tests.checkpoint.samples import dino_weights, linear, mmdetection_weights, save
from tests.tao_cases import make_state_dict


def idea_file(path, weights, **args):
    ema = {f"module.{key}": tensor + 1 for key, tensor in weights.items()}
    training_state = {"optimizer": {"state": {}}, "lr_scheduler": {}, "epoch": 11}
    return save(path, {"model": weights, "ema_model": ema, "args": argparse.Namespace(**args), **training_state})


@pytest.mark.parametrize("labels", [5, 92])
def test_idea(tmp_path, labels):
    weights = dino_weights(labels=labels)
    source = idea_file(tmp_path / "a.pth", weights, num_classes=4, dn_labelbook_size=labels - 1, lr=0.1)
    result = remap(source, ["Bat"])
    written = torch.load(result.output, weights_only=True)
    assert set(written) == {"model", "ema_model", "args", "dino_extend"}
    assert written["args"] == {"num_classes": 5, "dn_labelbook_size": labels, "lr": 0.1}
    assert torch.equal(written["model"]["label_enc.weight"][5:], weights["label_enc.weight"][4:])
    for key, tensor in written["model"].items():
        torch.testing.assert_close(written["ema_model"][f"module.{key}"], tensor + 1)
    assert f"num_classes = 5 and dn_labelbook_size = {labels}" in str(result)
    assert inspect(result.output).family == "IDEA DINO"


@pytest.mark.slow
def test_idea_with_a_resnet_runs_here_with_its_own_settings(tmp_path):
    weights = {key.removeprefix("model.model."): tensor for key, tensor in make_state_dict("resnet_50").items()}
    args = argparse.Namespace(nheads=4, pe_temperatureH=30, pe_temperatureW=40, dilation=False, backbone="resnet50")
    checkpoint = open_checkpoint(remap(save(tmp_path / "a.pth", {"model": weights, "args": args}), "Bat").output)
    detector = build_detector(checkpoint)
    found = detector.architecture
    assert (found.num_heads, found.pe_temperature_h, found.pe_temperature_w) == (4, 30, 40)
    assert (found.inverse_sigmoid_eps, found.num_labels) == (1e-3, 93)
    assert set(file_contents(checkpoint_of(detector, checkpoint, checkpoint.metadata))["model"]) == set(weights)


@pytest.mark.parametrize(("option", "value"), [("dilation", True), ("backbone", "convnext_xlarge_22k")])
def test_idea_variants_are_refused_by_name(tmp_path, option, value):
    source = idea_file(tmp_path / "a.pth", dino_weights(), **{option: value})
    assert f"{option} = {value!r}" in inspect(source).why_not_trainable


def test_mmdetection(tmp_path):
    weights = mmdetection_weights()
    meta = {
        "dataset_meta": {"classes": ("cat", "dog", "cow"), "palette": [(1, 1, 1), (2, 2, 2), (3, 3, 3)]},
        "cfg": "model = dict(bbox_head=dict(num_classes=3), num_queries=3)",
        "epoch": 12,
    }
    ema = {"steps": torch.tensor(9), **mmdetection_weights(prefix="module.")}
    contents = {"state_dict": weights, "ema_state_dict": ema, "meta": meta, "message_hub": {}, "param_schedulers": []}
    result = remap(save(tmp_path / "a.pth", contents), ["Bat", "Ball"], drop_class="cat")
    written = torch.load(result.output, weights_only=True)
    assert set(written) == {"state_dict", "ema_state_dict", "meta", "dino_extend"}
    assert written["meta"]["dataset_meta"]["classes"] == result.classes == ("dog", "cow", "Bat", "Ball")
    assert len(written["meta"]["dataset_meta"]["palette"]) == 4
    assert written["meta"]["cfg"] == "model = dict(bbox_head=dict(num_classes=4), num_queries=3)"
    assert written["meta"]["epoch"] == 0
    for before, after in ((weights, written["state_dict"]), (ema, written["ema_state_dict"])):
        for key, tensor in before.items():
            if "cls_branches" in key or "label_embedding" in key:
                assert len(after[key]) == 4
                assert torch.equal(after[key][:2], tensor[1:])
            else:
                assert torch.equal(after[key], tensor)


@pytest.mark.parametrize(
    ("meta", "names"),
    [({"CLASSES": ["cat"]}, ("cat",)), ({"dataset_meta": {"classes": "cat"}}, ("cat",)), ({}, (None,))],
)
def test_mmdetection_names(tmp_path, meta, names):
    assert inspect(save(tmp_path / "a.pth", {"state_dict": mmdetection_weights(1), "meta": meta})).classes == names


@pytest.fixture
def detr(tmp_path):
    (folder := tmp_path / "detr.v1").mkdir()
    save_file(linear("class_labels_classifier", 4) | linear("bbox_predictor", 4), folder / "model.safetensors")
    config = {"model_type": "detr", "id2label": {"2": "N/A", "0": "N/A", "1": "person"}, "d_model": 4}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


@pytest.mark.parametrize("entry", ["", "model.safetensors"])
def test_transformers(detr, entry):
    output = remap(detr / entry, "Drone").output
    assert output == detr.with_name("detr.v1_add_drone")
    before, after = (load_file(folder / "model.safetensors") for folder in (detr, output))
    for key, tensor in before.items():
        assert torch.equal(after[key][[0, 1, 2, -1]], tensor)  # "no object" stays last
    assert torch.equal(after["class_labels_classifier.weight"][3], before["class_labels_classifier.weight"][1])
    config = json.loads((output / "config.json").read_text())
    assert config["id2label"] == {"0": "N/A", "1": "person", "2": "N/A", "3": "Drone"}
    assert (config["label2id"]["Drone"], config["d_model"]) == (3, 4)
    assert (output / "preprocessor_config.json").is_file()
    assert inspect(output).untrained_rows == (3,)


def test_transformers_refusals(detr):
    with pytest.raises(DinoExtendError, match="never overwritten"):
        remap(detr, "Drone", output=detr)
    with pytest.raises(DinoExtendError, match="folder without"):
        inspect(detr.parent)
    (detr / "config.json").write_text('{"model_type": "yolos"}')
    with pytest.raises(DinoExtendError, match="'yolos', which is not supported"):
        inspect(detr)
