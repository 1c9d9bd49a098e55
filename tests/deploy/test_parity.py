import math
from copy import deepcopy

import numpy as np
import pytest
import torch

from dino_extend.core import boxes as duplicates
from dino_extend.core.preprocessing import Preprocessing
from dino_extend.deploy.graph import fix_batch
from dino_extend.deploy.onnx_runtime import Session
from dino_extend.deploy.parity import check_parity
from dino_extend.models.add_ons.config import AddOnConfig, DecoderConfig
from dino_extend.models.add_ons.kinds import build_add_on
from dino_extend.models.extended import Extended
from tests.deploy.graphs import altered, batch, nodes, onnx, random_detector, traced

TOKENS = 128


@pytest.fixture(scope="module")
def detector():
    """With an add-on, a real class at id 0, and proposals that are all but tied."""
    base = random_detector(("a", "c"))
    config = AddOnConfig("b", DecoderConfig("decoder", 30, 1), (1,), Preprocessing())
    add_on = build_add_on(config.head, 1, base, {})
    with torch.no_grad():
        for parameter in add_on.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        add_on.class_head.bias.zero_()
        for head in (base.head, add_on):
            head.proposals.class_head.weight *= 0.02
        add_on.decoder.box_head.layers[-1].bias[2:] += 3  # wide boxes, so that some are duplicates
    return Extended(base, [(config, add_on)], ("a", "b", "c"), Preprocessing(), {}).eval()


@pytest.fixture(scope="module")
def model(detector):
    return traced(detector)


def check(detector, model, **options):
    return check_parity(detector, model, [batch()], **options)


def with_noisy_ranking(model, head, size):
    noise = np.random.default_rng(0).uniform(-size, size, TOKENS).astype("f4")
    return altered(model, nodes(model, "TopK")[head].input[0], "Add", noise)


def test_a_true_graph_passes_and_nothing_is_changed(detector, model):
    before = model.SerializeToString()
    assert check(detector, model).ok(1e-5)
    assert model.SerializeToString() == before
    assert not (detector.base.pyramid._forward_hooks or detector.add_ons[0]._forward_pre_hooks)


def test_the_added_background_never_wins(detector, model):
    logits = Session(model)(batch())["pred_logits"]
    assert logits.shape == (3, 50, 4) and logits[..., 0].sigmoid().max() < 1e-9


def test_the_order_of_the_queries_does_not_count(detector, model):
    for name in ("pred_logits", "pred_boxes"):
        model = altered(model, name, "Gather", np.arange(50)[::-1], axis=1)
    assert check(detector, model).ok(1e-5)


def test_a_fixed_batch_takes_any_number_of_images(detector, model):
    model = deepcopy(model)
    fix_batch(model, 2)
    assert check(detector, model).ok(1e-5)


@pytest.mark.parametrize("head", [0, 1])
def test_swapped_near_ties_change_the_outputs_but_pass(detector, model, head):
    swapped = with_noisy_ranking(model, head, 4e-4)
    assert not check(detector, swapped, tie_width=0).ok()
    parity = check(detector, swapped)
    assert parity.ok(1e-5) and parity.same_ranking_used


@pytest.mark.parametrize("head", [0, 1])
def test_wrong_encoder_scores_fail(detector, model, head):
    assert not check(detector, with_noisy_ranking(model, head, 5e-3)).ok()


@pytest.mark.parametrize(("size", "ok"), [(5e-3, True), (5e-2, False)])
def test_proposals_that_score_next_to_nothing_may_round_further(detector, size, ok):
    faint = deepcopy(detector)
    faint.base.head.proposals.class_head.bias.data -= 10
    assert check(faint, with_noisy_ranking(traced(faint), 0, size)).ok() == ok


def test_a_topk_that_takes_the_worst_fails(detector, model):
    model = deepcopy(model)
    node = nodes(model, "TopK")[0]
    del node.attribute[:]
    node.attribute.append(onnx.helper.make_attribute("largest", 0))
    assert not check(detector, model).ok()


def test_a_right_ranking_that_is_misused_fails(detector, model):
    assert not check(detector, altered(model, nodes(model, "TopK")[0].output[1], "Div", np.int64(2))).ok()


def test_ties_do_not_excuse_another_fault(detector, model):
    parity = check(detector, altered(with_noisy_ranking(model, 0, 4e-4), "pred_boxes", "Add", np.float32(0.002)))
    assert parity.box_error == pytest.approx(0.002, abs=1e-5) and parity.score_error < 1e-5 and not parity.ok()


@pytest.mark.parametrize(
    ("op_type", "operand", "attributes"),
    [
        ("Add", np.float32(0.01), {}),
        ("Add", np.float32([50, 0, 0, 0]), {}),
        ("Gather", [0, 3, 2, 1], {"axis": 2}),
    ],
)
def test_wrong_scores_fail(detector, model, op_type, operand, attributes):
    assert check(detector, altered(model, "pred_logits", op_type, operand, **attributes)).score_error > 1e-3


def test_nan_or_a_lost_column_is_an_infinite_error(detector, model):
    assert check(detector, altered(model, "pred_boxes", "Add", np.float32("nan"))).box_error == math.inf
    assert check(detector, altered(model, "pred_logits", "Gather", [0, 1, 2], axis=2)).score_error == math.inf


def test_a_flipped_duplicate_passes_only_if_it_was_a_close_call(detector, model):
    """The graph's comparison of logits is nudged, by enough to reverse the closest pair of duplicates."""
    with torch.no_grad():
        logits, boxes = detector.add_ons[0].detect(batch(), detector.base.feature_maps(batch(), "encoder"))
    same_box = duplicates.iou(boxes[:, :, None], boxes[:, None]) > duplicates.NMS_IOU
    lead = (logits.mT - logits).where(same_box, 0).amax(-1)  # of the best query that has the same box
    nudge = 1.01 * lead[lead > 0].min().item()
    flipped = altered(model, nodes(model, "Less")[0].input[0], "Add", np.float32(nudge))
    assert not check(detector, flipped, tie_width=0).ok()
    assert check(detector, flipped, tie_width=2 * nudge).ok(1e-5)
