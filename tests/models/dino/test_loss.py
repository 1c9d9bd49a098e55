import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from dino_extend.core.batch import Labels, join_labels
from dino_extend.models.dino.decoder import HeadOutput, Stages
from dino_extend.models.dino.loss import UNMATCHED, DinoLoss, TermWeights, match

HERE, THERE, ELSEWHERE = [0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.2, 0.8, 0.1, 0.1]
CLASSES = 3
OBJECT, CROWD, UNCERTAIN = (False, False), (False, True), (True, True)  # is_pseudo, ignored


def labels(*entries):
    """Each entry is (box, class id, score, kind)."""
    boxes, class_ids, scores, kinds = zip(*entries, strict=True) if entries else ([], [], [], [])
    flags = torch.tensor(kinds).bool().view(-1, 2).unbind(1)
    columns = (torch.tensor(class_ids, dtype=torch.long), torch.tensor(scores).float(), *flags)
    return Labels(torch.tensor(boxes).view(-1, 4), *columns)


def targets(*images, exhaustive=(True,) * CLASSES):
    return join_labels(images, torch.tensor([exhaustive] * len(images)))


def stages(boxes, images=1):
    boxes = torch.tensor(boxes).expand(2, images, -1, -1)
    return Stages(torch.zeros(*boxes.shape[:3], CLASSES, requires_grad=True), boxes)


def pushes(boxes, wanted, loss=None):
    """(queries, classes): +1 where the loss raises a score, -1 where it lowers it, 0 where it has no opinion."""
    predictions = stages(boxes)
    (loss or DinoLoss())(HeadOutput(predictions, None), wanted).total.backward()
    return (-predictions.logits.grad[-1, 0].sign()).tolist()


def test_the_class_term_is_the_focal_loss():
    predictions = stages([HERE, THERE])._replace(logits=torch.linspace(-3, 2, 12).view(2, 1, 2, CLASSES))
    terms = DinoLoss()(HeadOutput(predictions, None), targets(labels((THERE, 1, 1, OBJECT)))).matching
    wanted = torch.tensor([[0.0, 0, 0], [0, 1, 0]])
    assert terms[-1].tolist() == pytest.approx(
        [sigmoid_focal_loss(predictions.logits[-1, 0], wanted).sum().item(), 0, 0], abs=1e-5
    )


def test_an_uncertain_pseudo_label_is_neither_object_nor_background_for_its_class_alone():
    assert pushes([HERE, THERE], targets(labels((HERE, 2, 0.2, UNCERTAIN)))) == [[-1, -1, 0], [-1, -1, -1]]


def test_a_crowd_covers_what_lies_inside_it_and_an_uncertain_pseudo_label_does_not():
    region = [0.3, 0.3, 0.6, 0.6]
    assert pushes([HERE, THERE], targets(labels((region, 1, 1, CROWD)))) == [[-1, 0, -1], [-1, -1, -1]]
    assert pushes([HERE], targets(labels((region, 1, 0.2, UNCERTAIN)))) == [[-1, -1, -1]]


def test_an_object_inside_a_crowd_is_still_learnt():
    assert pushes([HERE], targets(labels((HERE, 1, 1, OBJECT), (HERE, 1, 1, CROWD)))) == [[-1, 1, -1]]


def test_an_unlabelled_class_has_background_only_on_known_objects():
    wanted = targets(labels((HERE, 1, 1, OBJECT)), exhaustive=(True, True, False))
    assert pushes([HERE, THERE], wanted) == [[-1, 1, -1], [-1, -1, 0]]


def test_an_iou_target_lowers_the_score_of_a_loose_box():
    wanted, loss = targets(labels((HERE, 1, 1, OBJECT))), DinoLoss(iou_targets=(False, True, False))
    assert pushes([[0.2, 0.2, 0.2, 0.18]], wanted, loss)[0][1] == 1  # IoU 0.9, against a score of 0.5
    assert pushes([[0.2, 0.2, 0.2, 0.06]], wanted, loss)[0][1] == -1  # IoU 0.3


def test_a_class_weight_scales_all_terms_of_its_class():
    output, wanted = HeadOutput(stages([THERE]), None), targets(labels((HERE, 1, 1, OBJECT)))
    only, thrice = (DinoLoss(class_weights=(0.0, weight, 0.0))(output, wanted).matching for weight in (1.0, 3.0))
    assert (only > 0).all()
    torch.testing.assert_close(thrice, 3 * only)


def test_a_batch_without_boxes_is_all_background():
    assert pushes([HERE], targets(labels())) == [[-1, -1, -1]]


def test_matching_handles_uneven_images_and_more_objects_than_queries():
    crowded = labels((ELSEWHERE, 0, 1, OBJECT), (THERE, 0, 1, OBJECT), (HERE, 0, 1, OBJECT))
    queries = match(stages([HERE, THERE], 2), targets(crowded, labels((THERE, 1, 1, OBJECT))), TermWeights())
    assert queries[0].tolist() == [[UNMATCHED, 1, 0], [1, UNMATCHED, UNMATCHED]]


@pytest.mark.parametrize("image", [labels(), labels((HERE, 1, 1, OBJECT))])
def test_a_nan_never_reaches_the_solver(image):
    with pytest.raises(FloatingPointError):
        match(stages([[float("nan"), 0.5, 0.1, 0.1]]), targets(image), TermWeights())


def test_an_object_with_two_classes_has_one_query_that_is_a_positive_for_both():
    wanted = targets(labels((HERE, 2, 1, OBJECT), (THERE, 0, 1, OBJECT), (HERE, 1, 1, OBJECT)))
    boxes = [HERE, THERE, [0.21, 0.2, 0.2, 0.2]]
    assert pushes(boxes, wanted, DinoLoss(multi_label=True)) == [[-1, 1, 1], [1, -1, -1], [-1, -1, -1]]
    assert [row.count(1) for row in pushes(boxes, wanted)] == [1, 1, 1]


def test_the_denoising_queries_of_such_an_object_are_positives_for_both():
    noisy = stages([HERE] * 4)  # a positive for each of two targets, then their negatives
    wanted = targets(labels((HERE, 2, 1, OBJECT), (HERE, 1, 1, OBJECT)))
    DinoLoss(multi_label=True)(HeadOutput(stages([HERE]), noisy), wanted).total.backward()
    assert (-noisy.logits.grad[-1, 0].sign()).tolist() == [[-1, 1, 1]] * 2 + [[-1, -1, -1]] * 2
