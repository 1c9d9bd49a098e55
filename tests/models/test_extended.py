"""A base with add-ons whose weights have moved far, and which score everything high."""

import pytest
import torch

from dino_extend.checkpoint.detector import build_detector, build_network, checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import drop_rows, merge_rows, rename_class, with_replaced_labels
from dino_extend.core.boxes import iou
from dino_extend.core.detections import FILLER_LOGIT
from dino_extend.core.resizing import resized
from tests.add_ons import outputs_of_class, same_classes, with_add_on
from tests.tao_cases import make_batch, tiny_checkpoint

INPUTS = IMAGES, PADDING = make_batch(height=64, width=96)[:2]
OLD, FAR = ["BG", "cat", "dog"], {"noise": 0.1, "bias": 30}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return open_checkpoint(tiny_checkpoint(tmp_path_factory.mktemp("base") / "tiny.pth", OLD))


@pytest.fixture(scope="module", params=[("auto", "decoder"), ("backbone", "encoder")], ids="-".join)
def generations(base, request):
    second = with_add_on(base, "fox", depth=request.param[0], **FAR)
    return base, second, with_add_on(second, "owl", depth=request.param[1], **FAR)


@pytest.fixture(scope="module")
def pair(base):
    """One add-on with two classes."""
    return with_add_on(base, "fox", "owl", noise=0.1)


@pytest.mark.parametrize("generation", [0, 1])
def test_old_outputs_keep_their_bits(generations, generation):
    old, new = (build_detector(checkpoint)(*INPUTS) for checkpoint in (generations[generation], generations[2]))
    _, queries, classes = old.pred_logits.shape
    assert torch.equal(new.pred_logits[:, :queries, :classes], old.pred_logits)
    assert torch.equal(new.pred_boxes[:, :queries], old.pred_boxes)
    assert new.pred_logits.shape[1] > queries and (new.pred_logits[:, queries:, :classes] == FILLER_LOGIT).all()
    assert new.pred_logits.shape[2] == 5 and new.pred_logits.half().isfinite().all()


def test_a_file_keeps_its_add_ons(generations, tmp_path):
    save_checkpoint(generations[2], tmp_path / "saved.pth")
    saved = open_checkpoint(tmp_path / "saved.pth")
    assert saved.metadata == generations[2].metadata
    assert all(map(torch.equal, build_detector(saved)(*INPUTS), build_detector(generations[2])(*INPUTS)))
    assert torch.load(tmp_path / "saved.pth")["dino_extend"]["format_version"] == 4


def test_new_detections_never_crowd_out_old_ones(generations):
    old, new = (model.select(model(*INPUTS), 7) for model in map(build_detector, generations[:2]))
    kept = new[1] < 3
    assert not kept[:, :7].any()
    assert all(torch.equal(after[kept], before.flatten(0, 1)) for before, after in zip(old, new, strict=True))


def test_dropping_an_add_ons_class_gives_the_earlier_model_back(generations):
    earlier, dropped = build_detector(generations[1]), build_detector(drop_rows(generations[2], [4]))
    assert all(map(torch.equal, earlier(*INPUTS), dropped(*INPUTS)))


def test_removing_the_add_ons_gives_an_ordinary_checkpoint_with_every_class(generations):
    first, _, last = generations
    folded = checkpoint_of(build_network(last), last, Metadata(last.metadata.classes))
    assert list(folded.tensors) == list(first.tensors)
    assert (folded.metadata.add_ons, folded.num_classes) == ((), 5)


def test_dropping_or_renaming_one_class_of_an_add_on_changes_no_output_of_the_rest(pair):
    whole, dropped = build_detector(pair), build_detector(drop_rows(pair, [3]))
    assert same_classes(whole, dropped, *INPUTS) == dropped.classes == [*OLD, "owl"]
    renamed = build_detector(rename_class(pair, "fox", "wolf"))
    assert renamed.classes[3] == "wolf" and all(map(torch.equal, renamed(*INPUTS), whole(*INPUTS)))


def test_merged_classes_of_an_add_on_score_as_the_higher_one(pair):
    whole, merged = build_detector(pair), build_detector(drop_rows(merge_rows(pair, [3, 4]), [4]))
    assert same_classes(whole, merged, *INPUTS) == OLD
    for model in (whole, merged):
        model.add_ons[0].suppress = lambda logits, *_: logits  # NMS is by class, and so is not the same
    fox, owl, both = (
        outputs_of_class(model, name, *INPUTS)[0] for model, name in ((whole, "fox"), (whole, "owl"), (merged, "fox"))
    )
    assert torch.equal(both, fox.maximum(owl)) and (fox > owl).any() and (owl > fox).any()


@pytest.mark.parametrize("depth", ["auto", "decoder", "backbone"])
def test_an_add_on_of_another_size_sees_each_image_at_that_size(base, depth):
    plain, sized = (build_detector(with_add_on(base, "fox", depth=depth, size=size, **FAR)) for size in (None, 48))
    assert same_classes(plain, sized, *INPUTS) == OLD
    together = outputs_of_class(sized, "fox", *INPUTS)
    for index, (image, size) in enumerate([(IMAGES[:1], (72, 48)), (IMAGES[1:, :, :35, :51], (69, 48))]):
        alone = outputs_of_class(plain, "fox", resized(image, size))
        torch.testing.assert_close([part[index, None] for part in together], list(alone))


def test_a_class_replaces_only_the_named_label_and_only_on_its_own_objects(base):
    checkpoint = with_add_on(base, "fox", depth="decoder", noise=0.01)
    plain, replacing = map(build_detector, (checkpoint, with_replaced_labels(checkpoint, {"fox": ["dog"]})))
    assert same_classes(plain, replacing, *INPUTS) == plain.classes  # while it detects nothing

    shift = -outputs_of_class(plain, "fox", *INPUTS)[0].quantile(0.8)
    for model in (plain, replacing):
        model.add_ons[0].class_head.bias.data += shift
    assert same_classes(plain, replacing, *INPUTS) == ["BG", "cat", "fox"]
    (fox, fox_boxes), (dog, boxes) = (outputs_of_class(plain, name, *INPUTS) for name in ("fox", "dog"))
    is_fox = ((iou(boxes[:, :, None], fox_boxes[:, None]) > 0.5) & (fox[:, None] > 0)).any(2)
    assert 0 < is_fox.sum() < is_fox.numel()
    assert torch.equal(outputs_of_class(replacing, "dog", *INPUTS)[0], dog.masked_fill(is_fox, FILLER_LOGIT))
