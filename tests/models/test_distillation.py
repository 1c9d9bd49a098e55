"""One query lies on the left of the image and one on the right. The teacher has two classes, and the student three."""

import pytest
import torch

from dino_extend.core.batch import Labels, Sample, collate
from dino_extend.models.defaults import DistillationWeights
from dino_extend.models.distillation import Response, distillation_loss
from dino_extend.models.protocol import Distillation

LEFT, RIGHT = [0.2, 0.5, 0.2, 0.2], [0.8, 0.5, 0.2, 0.2]
TEACHER = Response(torch.ones(1, 1, 2, 2), torch.tensor([[[LEFT, RIGHT]]]), torch.ones(1, 4), torch.ones(1, 2, 4))


def pulled(open_classes, box=None, *, is_pseudo=False, exhaustive=False, path="replay"):
    """Which outputs of a student that has drifted in all of them get a gradient."""
    boxes = torch.tensor([box] if box else []).view(-1, 4)
    flags = torch.full((len(boxes),), is_pseudo), torch.zeros(len(boxes), dtype=torch.bool)
    labels = Labels(boxes, torch.zeros(len(boxes)).long(), torch.ones(len(boxes)), *flags)
    batch = collate([Sample(torch.zeros(3, 8, 8), labels, torch.full((3,), exhaustive), path)])
    drifted = (torch.zeros(1, 1, 2, 3), *(part + 0.01 for part in TEACHER[1:]))
    student = Response(*(part.requires_grad_() for part in drifted))
    distillation = Distillation(None, 1.0, {"replay": torch.tensor(open_classes)})
    distillation_loss(student, TEACHER, batch, distillation, DistillationWeights(1, 1, 1, 1, 1)).backward()
    logits, boxes, features, queries = (part.grad != 0 for part in student)
    return {
        "logits": logits[0, 0].tolist(),
        "boxes": boxes[0, 0].any(1).tolist(),
        "features": features.any().item(),
        "queries": queries[0].any(1).tolist(),
    }


def test_an_image_without_labels_is_held_in_everything_but_the_new_class():
    assert pulled([True, True]) == {"logits": [[1, 1, 0]] * 2, "boxes": [1, 1], "features": True, "queries": [1, 1]}
    assert pulled([True, True], LEFT, is_pseudo=True) == pulled([True, True])


def test_a_class_that_the_labels_cover_is_left_alone():
    assert pulled([False, True])["logits"] == [[0, 1, 0]] * 2


def test_a_labelled_object_is_left_alone_and_frees_the_features():
    expected = {"logits": [[0, 0, 0], [1, 1, 0]], "boxes": [0, 1], "features": False, "queries": [0, 1]}
    assert pulled([True, True], LEFT) == expected


@pytest.mark.parametrize(("open_classes", "path"), [([False, False], "replay"), ([True, True], "new")])
def test_a_fully_labelled_image_and_one_that_is_not_replayed_are_left_alone(open_classes, path):
    expected = {"logits": [[0, 0, 0]] * 2, "boxes": [0, 0], "features": False, "queries": [0, 0]}
    assert pulled(open_classes, exhaustive=True, path=path) == expected


def test_a_new_class_is_lowered_where_it_is_known_to_be_absent():
    assert pulled([True, True], exhaustive=True)["logits"] == [[1, 1, 1]] * 2
