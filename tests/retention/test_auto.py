"""The choice of the mode and of the branch's depth, and what replay does, with the demo's trained detector."""

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw

from dino_extend import DinoDataModule, DinoExtendError, DinoModule, load, preview, remap, train, validate
from dino_extend.retention import probe, strategy
from dino_extend.toy import DETECTOR, NEW_CLASS, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes
from tests.datasets import coco, found, write_coco
from tests.training.runs import changed

MODE, DEPTH = "train.retention.mode", "train.retention.branch_depth"
CORNERS = [(10 + 4 * number, 10 + number) for number in range(12)]


def triangles_alone(folder):
    """Another domain: no circle and no square."""
    source = write_coco(folder, coco([NEW_CLASS], [[(NEW_CLASS, [x, y, 30, 30])] for x, y in CORNERS]))
    for number, (x, y) in enumerate(CORNERS, 1):
        image = Image.new("RGB", (100, 80), (20, 20, 20 + number))
        ImageDraw.Draw(image).polygon([(x, y + 30), (x + 30, y + 30), (x + 15, y)], "orange")
        image.save(folder / f"images/p{number}.jpg")
    return source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    remap(DETECTOR, [NEW_CLASS], output=folder / "start.pth")
    return {
        "start": str(folder / "start.pth"),
        "scenes": write_scenes(folder / "scenes", 24, seed=1, labelled=[NEW_CLASS]),
        "circles": write_scenes(folder / "circles", 4, seed=1, labelled=["circle"]),
        "alone": triangles_alone(folder / "alone"),
        "replay": {"image_dir": write_scenes(folder / "replay", 30, seed=2)["image_dir"]},
    }


@pytest.fixture
def make_spec(sources, tmp_path):
    def make(images, replay=False, **retention):
        spec = yaml.safe_load(TRAIN_YAML) | {"results_dir": str(tmp_path)}
        spec["dataset"] |= {"train_data_sources": [sources[images]], "val_data_sources": []}
        retention["replay_sources"] = [sources["replay"]] * replay
        spec["train"] |= {"pretrained_model_path": sources["start"], "num_epochs": 1, "retention": retention}
        return spec

    return make


@pytest.fixture
def probe_results(monkeypatch):
    """The AP by depth that stands in for the trials."""
    results = {"decoder": 0.5}
    monkeypatch.setattr(strategy.exact, "probe_ap", lambda _, features, *__: results[features.depth])
    return results


@pytest.mark.parametrize(
    ("images", "replay", "mode", "reason"),
    [
        ("scenes", False, "distill", "the images show every old class"),
        ("alone", False, "exact", "clear objects of circle, square"),
        ("alone", True, "distill", "the images show every old class"),
        ("circles", False, "distill", "no new class to train a branch for"),
    ],
)
def test_auto_chooses_and_says_why(make_spec, probe_results, monkeypatch, capsys, images, replay, mode, reason):
    monkeypatch.setattr(strategy.auto, "FEW_BOXES", 13)  # above the 12 of "alone"
    assert DinoDataModule(make_spec(images, replay)).spec.train.retention.mode == mode
    said = capsys.readouterr().err
    assert f"auto chose {mode}" in said and reason in said
    assert ("For a file that TAO loads" in said) == (mode == "exact")


def test_few_boxes_get_a_branch(make_spec, probe_results, capsys):
    assert DinoDataModule(make_spec("scenes")).spec.train.retention.mode == "exact"
    assert "auto chose exact, as the new classes have only" in capsys.readouterr().err


def test_a_named_mode_is_kept_and_warned_of(make_spec, capsys):
    data = DinoDataModule(make_spec("alone", mode="distill"))
    data.make_targets()
    assert data.spec.train.retention.mode == "distill"
    assert "hardly show circle, square" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("results", "overrides", "depth"),
    [
        ({"decoder": 0.5}, [], "decoder"),
        ({"decoder": None}, [], "decoder"),
        ({"decoder": 0.01, "encoder": 0.5}, [], "encoder"),
        ({"decoder": 0.01, "encoder": 0.01}, [], "backbone"),
        ({"decoder": 0.01}, ["train.freeze=[backbone]"], "encoder"),
        ({"decoder": 0.5}, [f"{DEPTH}=backbone"], "backbone"),
    ],
)
def test_the_branch_is_the_shallowest_that_learns(make_spec, probe_results, results, overrides, depth):
    probe_results |= results
    detector = DinoModule(DinoDataModule(make_spec("alone"), overrides)).detector
    assert [branch.depth for branch in detector.branches] == [depth]


def test_a_backbone_branch_that_may_not_train_its_backbone_is_refused(make_spec):
    report = validate(make_spec("alone", mode="exact", branch_depth="backbone"), ["model.train_backbone=false"])
    assert "Choose encoder" in found(report, "error")["frozen_branch"]
    with pytest.raises(DinoExtendError, match="Choose encoder"):
        DinoDataModule(make_spec("alone", branch_depth="backbone"), ["model.train_backbone=false"])


def test_train_freeze_reaches_the_branchs_copy(make_spec):
    data = DinoDataModule(make_spec("alone", branch_depth="backbone"), ["train.freeze=[transformer.encoder]"])
    (branch,) = DinoModule(data).detector.branches
    assert not any(weight.requires_grad for weight in branch.encoder.parameters())
    assert all(weight.requires_grad for weight in branch.pyramid.parameters())


def test_a_dry_run_and_a_preview_do_not_probe(make_spec, probe_results):
    probe_results.clear()
    assert DinoDataModule(make_spec("alone"), ["train.is_dry_run=true"]).retention.depth == "decoder"
    assert len(preview(make_spec("alone"), count=1).images) == 1


@pytest.mark.slow
def test_a_run_without_retention_is_not_resumed_by_auto_and_a_named_depth_is(make_spec, probe_results, tmp_path):
    train(make_spec("alone", mode="off"))
    with pytest.raises(DinoExtendError, match="differs from this spec in its retention mode"):
        train(make_spec("alone"))
    elsewhere = f"results_dir={tmp_path / 'other'}"
    train(make_spec("alone", mode="exact", branch_depth="encoder"), [elsewhere])
    assert train(make_spec("alone"), [elsewhere, "train.num_epochs=2"]).branch_depth == "encoder"


@pytest.mark.slow
def test_the_probe_tells_a_visible_class_from_an_invisible_one_and_is_not_repeated(make_spec, tmp_path, monkeypatch):
    def ap(spec):
        data = DinoDataModule(spec, [f"{MODE}=exact", f"{DEPTH}=decoder"])
        return data.retention.probe("decoder", data.make_supervision(), data.teacher)

    visible, invisible = make_spec("scenes"), make_spec("scenes")
    boxes = [[(NEW_CLASS, [7 * number % 80, 11 * number % 60, 15, 15])] for number in range(12)]
    invisible["dataset"]["train_data_sources"] = [write_coco(tmp_path / "noise", coco([NEW_CLASS], boxes))]
    first = ap(visible)
    assert ap(invisible) < strategy.exact.PROBE_AP < first
    monkeypatch.delattr(probe, "_train")
    assert ap(visible) == first


@pytest.mark.slow
def test_a_resumed_run_keeps_what_auto_chose(make_spec, probe_results, tmp_path, capsys):
    probe_results |= {"decoder": 0.0, "encoder": 0.0}
    spec = make_spec("alone")
    unbroken = train(spec, ["train.num_epochs=2", f"results_dir={tmp_path / 'unbroken'}"])
    train(spec)
    probe_results |= {"decoder": 0.9}
    capsys.readouterr()
    resumed = train(spec, ["train.num_epochs=2"])
    assert (resumed.mode, resumed.branch_depth) == ("exact", "backbone")
    assert "auto chose" not in capsys.readouterr().err
    assert not changed(unbroken.checkpoint, resumed.checkpoint)

    images = torch.randn(2, 3, 64, 64)
    old, new = load(DETECTOR), load(resumed.checkpoint)
    before, after = old(images), new(images)
    assert torch.equal(after.pred_logits[:, : before.pred_logits.shape[1], :2], before.pred_logits)
    assert not all(map(torch.equal, new.branches[0].backbone.parameters(), old.backbone.parameters()))


@pytest.mark.parametrize("mode", ["distill", "exact"])
@pytest.mark.parametrize("negatives", [True, False])
def test_replay_images_are_the_new_classs_negatives_but_for_those_held_out(make_spec, probe_results, mode, negatives):
    data = DinoDataModule(make_spec("alone", True, mode=mode, replay_negatives=negatives))
    supervision, held_out = data.make_supervision(), data.experiment.held_out.paths()
    is_replay = np.array([path.parents[1].name == "replay" for path in supervision.images.paths()])
    assert len(held_out) == 6 and not set(held_out) & set(supervision.images.paths())
    assert supervision.exhaustive[is_replay, -1].sum() == 24 * negatives


@pytest.mark.parametrize(("replay", "limit", "distils"), [(False, 4, False), (False, 3, True), (True, 99, True)])
def test_a_short_run_distils_only_on_replay_images_and_in_head_tuning(make_spec, monkeypatch, replay, limit, distils):
    monkeypatch.setattr(strategy.distill, "LONG_EPOCH_STEPS", limit)  # the scenes alone make 3 steps
    data = DinoDataModule(make_spec("scenes", replay, mode="distill"))
    options = data.retention.loss_options(data.make_supervision(), data.teacher)
    assert (options.distillation is not None) == distils
    assert data.retention.head_tuning(data.make_supervision(), options, data.teacher).distillation.images


@pytest.mark.parametrize(("images", "replay", "folder"), [("scenes", False, "scenes"), ("scenes", True, "replay")])
def test_distillation_is_zero_at_the_teacher_and_pulls_back_to_it(make_spec, monkeypatch, images, replay, folder):
    monkeypatch.setattr(strategy.distill, "LONG_EPOCH_STEPS", 1)
    data = DinoDataModule(make_spec(images, replay, mode="distill"))
    student, options = (
        DinoModule(data).detector.eval(),
        data.retention.loss_options(data.make_supervision(), data.teacher),
    )
    assert {path.split("/")[-3] for path in options.distillation.images} == {folder}
    batch = next(batch for batch in data.train_dataloader() if options.distillation.images & set(batch.paths))

    def distance():
        return student._distil(student.encode(batch.images, batch.padding_mask), batch, options.distillation)

    assert distance().item() == pytest.approx(0, abs=1e-3)
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in student.parameters():
            weight += 0.003 * torch.randn_like(weight)
    optimizer, start = torch.optim.Adam(student.parameters(), 1e-4), distance().item()
    for _ in range(15):
        optimizer.zero_grad()
        distance().backward()
        optimizer.step()
    assert distance().item() < start / 2
