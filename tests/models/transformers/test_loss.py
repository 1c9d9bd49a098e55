import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dino_extend
from dino_extend.checkpoint.detector import build_detector
from dino_extend.checkpoint.store import open_checkpoint
from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.models.protocol import Distillation, LossOptions
from dino_extend.models.transformers.forward import log_odds
from dino_extend.spec import ModelSpec
from tests.add_ons import with_add_on

IMAGE = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(0))
EVERYWHERE = [0.5, 0.5, 3, 3]


def sample(boxes=(), class_ids=(), ignored=False, exhaustive=(True, True), image=IMAGE, path="a"):
    count = len(boxes)
    flags = torch.zeros(count, dtype=torch.bool), torch.full((count,), ignored)
    labels = Labels(torch.tensor(boxes).view(-1, 4), torch.tensor(class_ids).long(), torch.ones(count), *flags)
    return Sample(image, labels, torch.tensor(exhaustive), path)


def bias_gradient(model, *samples):
    loss = model.train().loss(collate(samples), ModelSpec(), LossOptions()).total
    return torch.autograd.grad(loss, model._class_heads()[-1].bias)[0]


@given(st.lists(st.floats(-30, 30), min_size=2, max_size=6))
def test_log_odds_are_exact_however_confident_the_query(values):
    logits = torch.tensor(values, dtype=torch.float64)
    expected = [logits[i] - torch.cat([logits[:i], logits[i + 1 :]]).logsumexp(0) for i in range(len(values) - 1)]
    torch.testing.assert_close(log_odds(logits.float()), torch.stack(expected).float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("family", ["conditional_detr", "rt_detr", "d_fine", "rf_detr"])
def test_a_class_without_labels_is_not_taught_as_background(tiny, family):
    model = dino_extend.load(tiny(family))
    assert (bias_gradient(model, sample()) > 0).all()
    for unknown in (sample(exhaustive=(True, False)), sample([EVERYWHERE], [1], ignored=True)):
        known, hidden = bias_gradient(model, unknown).tolist()
        assert known > 0 == hidden


def test_under_a_softmax_such_a_query_is_not_taught_as_no_object(tiny):
    model = dino_extend.load(tiny("detr"))
    model.shift_class_bias([1], 5, 0)
    assert bias_gradient(model, sample())[-1] < 0
    assert not bias_gradient(model, sample(exhaustive=(True, False))).any()
    assert bias_gradient(model, sample([[0.5, 0.5, 0.2, 0.2]], [0], exhaustive=(True, False)))[0] < 0


@pytest.mark.parametrize("family", ["detr", "rt_detr", "rf_detr"])
def test_distillation_is_zero_until_the_student_drifts(tiny, family):
    student, teacher = (dino_extend.load(tiny(family)) for _ in range(2))
    batch = collate([sample(), sample(image=IMAGE[:, :40, :50])])
    options = LossOptions(distillation=Distillation(teacher, 1.0, {"a": torch.tensor([True, True])}))
    assert student.loss(batch, ModelSpec(), options).total.item() == pytest.approx(0, abs=1e-4)
    student.shift_class_bias([0], 1, 0)
    assert student.loss(batch, ModelSpec(), options).total > 1e-3


@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_an_add_on_finds_the_one_object_that_it_was_shown(tiny, family):
    torch.manual_seed(0)
    model, box = build_detector(with_add_on(open_checkpoint(tiny(family)), "new")), [0.3, 0.6, 0.25, 0.3]
    batch = collate([sample([box], [2], exhaustive=(True,) * 3)])
    optimizer = torch.optim.Adam(model.add_ons.parameters(), 1e-3)
    for _ in range(40):
        optimizer.zero_grad()
        model.loss(batch, ModelSpec(), LossOptions()).total.backward()
        optimizer.step()
    logits, boxes = (part[0, 12:].detach() for part in model(batch.images))
    torch.testing.assert_close(boxes[logits[:, 2].argmax()], torch.tensor(box), rtol=0, atol=0.05)
    assert (logits[:, 2].sigmoid() > 0.3).sum() == 1


@pytest.mark.parametrize("family", ["detr", "deformable_detr"])
def test_outputs_that_are_not_finite_are_told_from_other_errors(tiny, family):
    with pytest.raises(FloatingPointError):
        bias_gradient(dino_extend.load(tiny(family)), sample(image=IMAGE * torch.nan))
