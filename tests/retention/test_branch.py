import pytest
import torch

from dino_extend.checkpoint.detector import build_detector, checkpoint_of
from dino_extend.checkpoint.metadata import Metadata
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.checkpoint.surgery import add_classes, drop_rows
from tests.tao_cases import make_batch, tiny_checkpoint

INPUTS = make_batch(height=64, width=96)[:2]


def extend(checkpoint, name, depth):
    """Add a class on a branch whose weights have moved far, and which scores everything high."""
    remapped = add_classes(checkpoint, [name])
    detector = build_detector(remapped).with_branch(remapped.metadata.untrained_rows, depth)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, detector.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
        detector.branches[-1].class_head.bias += 30
    return checkpoint_of(detector, remapped, Metadata(remapped.metadata.classes))


@pytest.fixture(params=[("decoder", "decoder"), ("backbone", "encoder")], ids="-".join)
def generations(tmp_path, request):
    torch.manual_seed(0)
    first = open_checkpoint(tiny_checkpoint(tmp_path / "tiny.pth", ["BG", "cat", "dog"]))
    second = extend(first, "fox", request.param[0])
    return first, second, extend(second, "owl", request.param[1])


@pytest.mark.parametrize("generation", [0, 1])
def test_old_outputs_keep_their_bits(generations, generation):
    old, new = (build_detector(checkpoint)(*INPUTS) for checkpoint in (generations[generation], generations[2]))
    _, queries, classes = old.pred_logits.shape
    assert torch.equal(new.pred_logits[:, :queries, :classes], old.pred_logits)
    assert torch.equal(new.pred_boxes[:, :queries], old.pred_boxes)
    assert new.pred_logits.shape == (2, 60, 5)
    assert new.pred_logits.half().isfinite().all()


def test_a_file_keeps_its_depths_and_needs_a_new_format_only_for_deep_ones(generations, request, tmp_path):
    save_checkpoint(generations[2], tmp_path / "saved.pth")
    detector = build_detector(open_checkpoint(tmp_path / "saved.pth"))
    depths = request.node.callspec.params["generations"]
    assert tuple(branch.depth for branch in detector.branches) == depths
    assert all(map(torch.equal, detector(*INPUTS), build_detector(generations[2])(*INPUTS)))
    assert torch.load(tmp_path / "saved.pth")["dino_extend"]["format_version"] == (3 if "encoder" in depths else 1)


def test_new_detections_never_crowd_out_old_ones(generations):
    old, new = (model.select(model(*INPUTS), 7) for model in map(build_detector, generations[:2]))
    kept = new[1] < 3
    assert not kept[:, :7].any()
    assert all(torch.equal(after[kept], before.flatten(0, 1)) for before, after in zip(old, new, strict=True))


def test_dropping_a_branchs_class_gives_the_earlier_model_back(generations):
    earlier, dropped = build_detector(generations[1]), build_detector(drop_rows(generations[2], [4]))
    assert all(map(torch.equal, earlier(*INPUTS), dropped(*INPUTS)))


def test_removing_the_branches_gives_an_ordinary_checkpoint_with_every_class(generations):
    first, _, last = generations
    folded = checkpoint_of(build_detector(last).without_branches(), last, last.metadata)
    assert list(folded.tensors) == list(first.tensors)
    assert (folded.metadata.branches, folded.num_classes) == ((), 5)
