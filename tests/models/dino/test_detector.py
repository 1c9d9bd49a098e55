import copy

import pytest
import torch

import dino_extend
from dino_extend.core.detections import DetectorOutput
from tests.tao_cases import make_batch, tiny_checkpoint


@pytest.fixture
def model(tmp_path):
    return dino_extend.load(tiny_checkpoint(tmp_path / "tiny.pth", ["BG", "cat", "dog"]))


def test_a_loaded_model_is_an_ordinary_module(model):
    images = make_batch(height=64, width=80)[0].requires_grad_()
    output = copy.deepcopy(model)(images)
    assert model.classes == ["BG", "cat", "dog"]
    assert not any(module.training for module in model.modules())
    assert (output.pred_logits.shape, output.pred_boxes.shape) == ((2, 20, 3), (2, 20, 4))
    (output.pred_logits.sum() + output.pred_boxes.sum()).backward()
    assert images.grad.isfinite().all() and images.grad.abs().sum() > 0
    torch.testing.assert_close(model.double()(images.double()).pred_boxes.float(), output.pred_boxes, atol=1e-4, rtol=0)


def test_no_mask_means_no_padding(model):
    images, padding, _ = make_batch(height=64, width=80)
    torch.testing.assert_close(model(images), model(images, torch.zeros_like(padding)))


def test_an_image_with_fewer_tokens_than_queries(model):
    output = model(torch.ones(1, 3, 17, 23))
    assert output.pred_logits.shape == (1, 20, 3)
    assert output.pred_boxes.isfinite().all()


def test_boxes_stay_in_fp32_under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*make_batch(height=64, width=80)[:2])
    assert output.pred_logits.dtype == output.pred_boxes.dtype == torch.float32


def test_under_autocast_a_norm_s_gradient_counts_every_token(model):
    norm, tokens = model.encoder.layers[0].attention_norm, 20_000
    with torch.autocast("cpu", torch.bfloat16):
        output = norm(torch.randn(tokens, len(norm.bias), dtype=torch.bfloat16))
    output.sum().backward()
    assert norm.bias.grad.tolist() == [tokens] * len(norm.bias)


def test_autocast_costs_no_weight_its_gradient(model):
    with torch.autocast("cpu", torch.bfloat16):
        stages = model.head(model.encode(make_batch(height=64, width=80)[0])).matching
    stages.logits.sum().backward()
    assert model.head.proposals.projection.weight.grad.any()


@pytest.mark.parametrize("size", [(1, 90), (90, 15)])
def test_a_sliver_of_an_image(model, size):
    images = torch.ones(1, 3, *size)
    for padding in (None, torch.zeros(1, *size, dtype=torch.bool)):
        assert model(images, padding).pred_boxes.isfinite().all()


def test_selection_takes_the_best_pairs_of_query_and_class(model):
    logits, boxes = torch.full((1, 20, 3), -9.0), torch.zeros(1, 20, 4)
    logits[0, 4, 2], logits[0, 4, 1], logits[0, 7, 1] = 3, 1, 2
    boxes[0, 4] = torch.tensor([0.5, 0.5, 0.5, 0.25])
    scores, class_ids, corners = model.select(DetectorOutput(logits, boxes), 3)
    torch.testing.assert_close(scores[0], torch.tensor([3.0, 2, 1]).sigmoid())
    assert class_ids.tolist() == [[2, 1, 1]]
    assert corners[0, 2].tolist() == [0.25, 0.375, 0.75, 0.625]
    assert model.select(DetectorOutput(logits, boxes), 300)[0].shape == (1, 60)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([torch.zeros(3, 32, 32)], r"\[3, 32, 32\]"),
        ([torch.zeros(1, 3, 32, 32, dtype=torch.uint8)], "uint8"),
        ([torch.zeros(1, 3, 32, 32), torch.zeros(1, 32, 32)], "boolean"),
    ],
)
def test_wrong_inputs_are_named(model, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        model(*arguments)
