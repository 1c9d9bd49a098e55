"""Our model against what MMDetection, TAO and IDEA computed on the same weights and input, and files written back."""

import numpy as np
import pytest
import torch

from dino_extend.checkpoint.architecture import architecture_from_spec
from dino_extend.checkpoint.detector import build_detector, checkpoint_of, contradictions
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import file_contents, open_checkpoint
from dino_extend.checkpoint.surgery import add_classes
from dino_extend.models.dino.detector import Dino
from dino_extend.spec import ModelSpec
from tests.add_ons import with_add_on
from tests.checkpoint.samples import mmdetection_weights, save
from tests.recorded_cases import CLASSES, INDEX, case_batch, case_contents, recorded, recorded_keys

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["mmdetection_r50", "mmdetection_swin", "tao_swin", "idea_r50", "idea_swin"])
def case(request, tmp_path_factory):
    path = save(tmp_path_factory.mktemp("case") / "model.pth", case_contents(request.param))
    checkpoint = open_checkpoint(path, CLASSES)
    assert request.param.startswith(checkpoint.layout.name)
    yield checkpoint, build_detector(checkpoint), recorded(request.param)
    path.unlink()


@torch.no_grad()
def test_outputs(case):
    _, model, expected = case
    images, padding = case_batch()
    stages, unpadded = model.head(model.encode(images, padding)).matching, model(images[:1])
    actual = {"logits": stages.logits[1:], "boxes": stages.boxes[1:]}
    actual |= {"unpadded_logits": unpadded.pred_logits, "unpadded_boxes": unpadded.pred_boxes}
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-4, err_msg=name)


def test_the_same_weights_are_frozen(case):
    checkpoint, model, expected = case
    keys = checkpoint.layout.keys(model.architecture)
    frozen = {keys.stored_keys(name)[0] for name, weight in model.named_parameters() if not weight.requires_grad}
    # IDEA also freezes its ResNet's first stage, which trains here as it does in TAO.
    is_ideas = checkpoint.layout.name == "idea"
    assert frozen == {key for key in expected["frozen"] if not (is_ideas and ".layer1." in key)}


def test_saving_gives_every_tensor_back(case):
    checkpoint, model, _ = case
    saved = checkpoint_of(model, checkpoint, checkpoint.metadata)
    assert saved.layout is checkpoint.layout and list(saved.tensors) == list(checkpoint.tensors)
    assert saved.fingerprint == checkpoint.fingerprint


@torch.no_grad()
def test_a_new_class_leaves_the_outputs_alone(case):
    checkpoint, model, _ = case
    before, after = model(*case_batch()), build_detector(add_classes(checkpoint, ["Bat"]))(*case_batch())
    torch.testing.assert_close((after.pred_logits[..., :-1], after.pred_boxes), tuple(before), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "encoders"), [("mmdetection_r50", 6), ("mmdetection_swin", 2)])
def test_the_encoders_head_follows_the_decoders(tmp_path, name, encoders):
    contents = case_contents(name) if name == "mmdetection_swin" else {"state_dict": mmdetection_weights()}
    contents["ema_state_dict"] = {f"module.{key}": tensor + 0 for key, tensor in contents["state_dict"].items()}
    grown = file_contents(add_classes(open_checkpoint(save(tmp_path / "a.pth", contents), CLASSES), ["Bat"], "Person"))
    for weights, prefix in ((grown["state_dict"], ""), (grown["ema_state_dict"], "module.")):
        biases = [weights[f"{prefix}bbox_head.cls_branches.{index}.bias"] for index in range(encoders + 1)]
        assert [float(bias[0] - bias[-1]) for bias in biases] == pytest.approx([4.605] * encoders + [1], abs=1e-3)


def test_a_copy_of_the_decoder_takes_the_heads_of_its_own_layers(tmp_path):
    checkpoint = open_checkpoint(save(tmp_path / "a.pth", case_contents("mmdetection_r50")))
    model = build_detector(with_add_on(checkpoint, "a", "b", depth="decoder"))
    base, (add_on,) = model.base, model.add_ons
    with torch.no_grad():
        memory = base.encode(*case_batch())
        own, chosen = base.head(memory).matching, base.head.proposals.choose(memory, 100)
        torch.testing.assert_close(add_on(memory, chosen=chosen).matching.boxes, own.boxes[:4])
    for copied, head in zip(add_on.class_heads, base.head.class_heads[:3], strict=True):
        torch.testing.assert_close(copied.weight, head.weight.mean(0).expand(2, -1))


def test_a_new_swin_detector_has_exactly_taos_keys():
    sizes = {"enc_layers": 1, "dec_layers": 2, "dim_feedforward": 32, "num_queries": 100}
    spec = ModelSpec(backbone="swin_tiny_patch4_window7_224", **sizes)
    checkpoint = checkpoint_of(Dino(architecture_from_spec(spec, 3), CLASSES), None, Metadata(CLASSES))
    shapes = {checkpoint.prefix + key: tuple(tensor.shape) for key, tensor in checkpoint.tensors.items()}
    assert shapes == {key: shape for key, shape, _ in recorded_keys("tao_swin")}
    index = recorded("tao_swin")[INDEX]
    assert all(np.array_equal(tensor, index) for key, tensor in checkpoint.tensors.items() if key.endswith(INDEX))
    assert contradictions(checkpoint, spec) == []
