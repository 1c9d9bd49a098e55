"""Our model and loss against what TAO computed on the same weights and input."""

import numpy as np
import pytest
import torch

from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.layouts.tao import DinoKeys
from dino_extend.checkpoint.store import file_contents, open_checkpoint
from dino_extend.models.dino.decoder import Denoising
from dino_extend.models.dino.loss import DinoLoss
from tests.tao_cases import CASES, make_batch, make_state_dict, padded_targets

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=sorted(path.stem for path in CASES.glob("*.tsv")))
def case(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("case") / "model.pth"
    torch.save({"state_dict": make_state_dict(request.param)}, path)
    checkpoint = open_checkpoint(path)
    yield checkpoint, build_detector(checkpoint), np.load(CASES / f"{request.param}.npz")
    path.unlink()


@torch.no_grad()
def test_outputs(case):
    _, model, expected = case
    images, padding, _ = make_batch(int(expected["batch_seed"]))
    output, memory = model(images, padding), model.encode(images, padding)
    stages = model.head(memory).matching
    actual = {
        f"backbone_{i}": level.permute(0, 3, 1, 2)[:, ::16, ::3, ::3] for i, level in enumerate(model.backbone(images))
    }
    actual |= {"memory": memory.tokens[:, ::23, ::16], "proposal_boxes": stages.boxes[0], **output._asdict()}
    if model.architecture.decoder_layers > 1:
        actual["layer_0_boxes"] = stages.boxes[1]
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=1e-4, err_msg=name)


def test_losses_and_gradients(case):
    checkpoint, model, expected = case
    images, padding, labels = make_batch(int(expected["batch_seed"]))
    targets = padded_targets(labels, checkpoint.num_classes)
    objects = targets.objects
    noisy = Denoising(label_noise=0, box_noise=0).queries(
        objects.class_ids, objects.boxes, objects.present, checkpoint.num_classes
    )
    losses = DinoLoss()(model.head(model.encode(images, padding), noisy), targets)
    losses.total.backward()

    layers = [f"_{layer}" for layer in range(len(losses.denoising) - 1)] + [""]
    stages = zip(
        ["_interm", *layers, *(f"_dn{layer}" for layer in layers)], [*losses.matching, *losses.denoising], strict=True
    )
    terms = {
        f"loss_{term}{stage}": value.item()
        for stage, values in stages
        for term, value in zip(("ce", "bbox", "giou"), values, strict=True)
    }
    assert_close(losses.total.item(), expected["loss_total"], "total")
    assert set(terms) == set(expected["loss_names"])
    for name, value in zip(expected["loss_names"], expected["loss_values"], strict=True):
        assert_close(terms[name], value, name)

    norms = {
        checkpoint.prefix + DinoKeys(model.architecture).stored_keys(name)[0]: parameter.grad.double().norm().item()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    assert set(norms) <= set(expected["grad_keys"])
    for key, value in zip(expected["grad_keys"], expected["grad_norms"], strict=True):
        assert_close(norms.get(key, 0), value, key)


def test_saving_gives_every_tensor_back(case):
    checkpoint, model, _ = case
    saved = file_contents(checkpoint_of(model, checkpoint, checkpoint.metadata))["state_dict"]
    original = torch.load(checkpoint.path, weights_only=True)["state_dict"]
    assert list(saved) == list(original)
    assert all(torch.equal(saved[key], original[key]) for key in original)


def assert_close(actual, expected, name):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6, err_msg=name)
