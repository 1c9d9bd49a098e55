"""The accurate add-on's parts, on features that are made up."""

import io
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from dino_extend.core.batch import Labels, join_labels
from dino_extend.core.boxes import iou
from dino_extend.models.add_ons.accurate import AccurateAddOn, voted_boxes
from dino_extend.models.add_ons.accurate.encoders import Features
from dino_extend.models.add_ons.accurate.examples import Example, Examples
from dino_extend.models.supervision import score_targets

ENCODERS = SimpleNamespace(num_boxes=16, text_width=4, descriptor_width=8, patch_width=6)
CENTRES = torch.cartesian_prod(*[torch.arange(4) / 4 + 0.125] * 2)
BOXES = torch.cat([CENTRES, torch.full((16, 2), 0.2)], dim=1)


def targets(boxes, class_ids, exhaustive=(True, True), ignored=False):
    count = len(boxes)
    labels = Labels(
        boxes, torch.tensor(class_ids), torch.ones(count), torch.zeros(count).bool(), torch.full([count], ignored)
    )
    return join_labels([labels], torch.tensor([exhaustive]))


def example(image, class_id=None):
    """One box holds an object, which the descriptor of its class's number shows."""
    generator = torch.Generator().manual_seed(image)
    place, class_id = image % 16, image % 2 if class_id is None else class_id
    descriptors = 0.3 * torch.randn(1, 16, 8, generator=generator)
    descriptors[0, place, class_id] += 4
    embeddings = F.pad(torch.zeros(1, 16, 4), (0, 1), value=-4.0)
    features = Features(BOXES[None], embeddings, descriptors, torch.zeros(1, 4, 4, 6), torch.rand(1, 3, 16, 16))
    return Example(features, targets(BOXES[[place]], [class_id]))


def fitted(add_on, make, count, has_earlier_images=True):
    add_on.examples = Examples(lambda image, view: make(image), count, 1, torch.device("cpu"))
    add_on.fit_probe(has_earlier_images=has_earlier_images)
    return add_on


def best(add_on, image):
    logits, boxes = add_on.eval().detect(torch.zeros(1), example(image).features)
    query, class_id = divmod(int(logits[0].argmax()), 2)
    return class_id, boxes[0, query], logits[0, query, class_id]


def test_the_probe_finds_the_object_in_an_unseen_image():
    add_on = fitted(AccurateAddOn(2, ENCODERS), example, 8)
    for image in (100, 101):
        class_id, box, _ = best(add_on, image)
        assert class_id == image % 2 and iou(box, BOXES[image % 16]) > 0.99
    assert add_on.images_per_class == 4


def test_with_the_earlier_images_a_fit_starts_again_from_the_names():
    again = fitted(fitted(AccurateAddOn(2, ENCODERS), example, 4), example, 8)
    assert torch.equal(again.probe.weight, fitted(AccurateAddOn(2, ENCODERS), example, 8).probe.weight)


def test_without_them_what_was_learnt_holds():
    add_on = fitted(AccurateAddOn(2, ENCODERS), example, 40)
    before = best(add_on, 101)[2]
    fitted(add_on, lambda image: example(image, class_id=0), 3, has_earlier_images=False)
    assert best(add_on, 101)[2].item() == pytest.approx(before.item(), abs=0.1)
    assert add_on.images_per_class == 21.5


def with_inside(image, inside, class_id=0):
    made = example(image, class_id)
    made.features.descriptors[0, image % 16, 2:5] = torch.tensor(inside)
    return made


def test_a_box_that_is_unlike_every_labelled_object_loses_score():
    add_on = fitted(AccurateAddOn(2, ENCODERS), lambda image: with_inside(image, [1.0, 0, 0]), 8)
    alike, unlike = (
        add_on.prototypes(with_inside(0, one).features.descriptors)[0, 0] for one in torch.eye(3)[:2].tolist()
    )
    assert alike.tolist() == [0, 0]
    assert unlike.tolist() == [pytest.approx(4), 0]  # the second class has no boxes to be unlike


@pytest.mark.parametrize("together", [True, False])
def test_a_rare_look_of_a_class_loses_none(together):
    def make(image):
        return with_inside(image, [1.0, 0, 0] if image < 36 else [0, 1.0, 0])

    add_on = fitted(AccurateAddOn(2, ENCODERS), make, 40 if together else 36)
    if not together:
        fitted(add_on, lambda image: make(36 + image), 4, has_earlier_images=False)
    for image in (0, 39):
        assert add_on.prototypes(make(image).features.descriptors)[0, image % 16, 0] < 1e-3


def test_a_class_is_background_only_where_the_labels_say_so():
    wanted, known, _ = score_targets(BOXES[:2], targets(BOXES[:1], [0], exhaustive=(True, False)))
    assert wanted.tolist() == [[1, 0], [0, 0]]
    assert known.tolist() == [[True, True], [True, False]]
    _, known, _ = score_targets(BOXES[:2], targets(BOXES[:1], [0], ignored=True))
    assert known.tolist() == [[False, True], [True, True]]


def test_the_duplicate_of_a_sure_object_scores_under_a_half():
    boxes = torch.tensor([[[0.5, 0.5, 0.2, 0.2], [0.52, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]]])
    logits = AccurateAddOn(1, ENCODERS).suppress(torch.tensor([[[12.0], [11.0], [3.0]]]), boxes, 0.0)[0, :, 0]
    assert logits[0] == 12 and logits[1] < 0 and logits[2] == 3


def test_rounding_does_not_pull_a_faint_box_towards_a_sure_one_that_starts_to_overlap_it():
    def faint_box(width):
        boxes = torch.tensor([[[0.5, 0.5, width, 1.0], [0.5, 0.5, 1.0, 1.0]]])
        return voted_boxes(torch.tensor([[[-14.0], [5.0]]]), boxes)[0, 0]

    widths = torch.linspace(0.37, 0.38, 101).tolist()
    assert max((faint_box(width + 1e-6) - faint_box(width)).abs().max() for width in widths) < 5e-4


def test_faint_boxes_vote_alike_in_onnx_runtime():
    onnxruntime, generator = pytest.importorskip("onnxruntime"), torch.Generator().manual_seed(0)
    logits, boxes = torch.rand(1, 300, 1, generator=generator) * 6 - 18, torch.rand(1, 300, 4, generator=generator)
    voting, file = torch.nn.Module(), io.BytesIO()
    voting.forward = voted_boxes
    torch.onnx.export(voting, (logits, boxes), file, input_names=["logits", "boxes"], dynamo=False)
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(
        None, {"logits": logits.numpy(), "boxes": boxes.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), voted_boxes(logits, boxes), atol=1e-5, rtol=0)
