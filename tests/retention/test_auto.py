"""The choice of the mode, the plan, and what replay does, with the demo's trained detector."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw

from dino_extend import DinoDataModule, DinoExtendError, DinoModule, inspect, load, remap, train, validate
from dino_extend.checkpoint.store import open_checkpoint, save_checkpoint
from dino_extend.data.dataset import Supervision
from dino_extend.toy import DETECTOR, NEW_CLASS, OLD_CLASSES, TRAIN_YAML
from dino_extend.toy.scenes import write_scenes
from tests.add_ons import with_add_on
from tests.datasets import coco, found, write_coco
from tests.training.runs import NO_DETECTOR, changed

MODE, NETWORK, NO_NEW_CLASS = "train.retention.mode", "model.train_backbone=true", "model.add_classes=[]"
CORNERS = [(10 + 4 * number, 10 + number) for number in range(12)]


def triangles_alone(folder):
    """Another domain: no circle and no square."""
    source = write_coco(folder, coco([NEW_CLASS], [[(NEW_CLASS, [x, y, 30, 30])] for x, y in CORNERS]))
    for number, (x, y) in enumerate(CORNERS, 1):
        image = Image.new("RGB", (100, 80), (20, 20, 20 + number))
        ImageDraw.Draw(image).polygon([(x, y + 30), (x + 30, y + 30), (x + 15, y)], "orange")
        image.save(folder / f"images/p{number}.jpg")
    return source


def with_unseen_squares(source):
    """Most of its labelled squares are where the teacher sees none, as in images that are too dim for it."""
    path = Path(source["json_file"])
    contents = json.loads(path.read_bytes())
    square = next(category["id"] for category in contents["categories"] if category["name"] == "square")
    for image in contents["images"] * 3:
        number = len(contents["annotations"]) + 1
        box = {"id": number, "image_id": image["id"], "category_id": square, "bbox": [number, 0, 8, 8]}
        contents["annotations"].append(box)
    path.write_text(json.dumps(contents))
    return source


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    save_checkpoint(with_add_on(open_checkpoint(DETECTOR), NEW_CLASS), folder / "extended.pth")
    return {
        "extended": f"train.pretrained_model_path={folder / 'extended.pth'}",
        "scenes": write_scenes(folder / "scenes", 16, seed=1, labelled=[NEW_CLASS]),
        "labelled": write_scenes(folder / "labelled", 16, seed=1),
        "unseen": with_unseen_squares(write_scenes(folder / "unseen", 16, seed=1)),
        "circles": write_scenes(folder / "circles", 4, seed=3, labelled=["circle"]),
        "alone": triangles_alone(folder / "alone"),
        "replay": {"image_dir": write_scenes(folder / "replay", 30, seed=2)["image_dir"]},
    }


@pytest.fixture
def make_spec(sources, tmp_path):
    def make(images, replay=False, **retention):
        spec = yaml.safe_load(TRAIN_YAML) | {"results_dir": str(tmp_path)}
        spec["dataset"] |= {"train_data_sources": [sources[images]], "val_data_sources": []}
        retention.setdefault("replay_sources", [sources["replay"]] * replay)
        spec["train"] |= {"pretrained_model_path": str(DETECTOR), "num_epochs": 1, "retention": retention}
        return spec

    return make


@pytest.mark.parametrize(
    ("images", "replay", "overrides", "mode", "reason"),
    [
        ("scenes", False, [], "exact", "it loses nothing"),
        ("labelled", True, [], "exact", "it loses nothing"),
        ("scenes", False, ["model.train_backbone=false"], "exact", "it loses nothing"),
        ("scenes", False, [NETWORK], "distill", "the starting model detects every old class"),
        ("labelled", False, [NETWORK], "distill", "the starting model detects every old class"),
        ("alone", False, [NETWORK], "exact", "hardly detects circle, square in these images"),
        ("alone", True, [NETWORK], "distill", "the starting model detects every old class"),
        ("unseen", False, [NETWORK], "exact", "hardly detects square in these images"),
        ("circles", False, [], "distill", "no boxes of a class that an add-on could learn"),
        ("circles", False, [NO_NEW_CLASS], "distill", "no boxes of a class that an add-on could learn"),
        ("scenes", False, ["model.max_queries=10"], "distill", "changes the network"),
        ("scenes", False, ["model.backbone=timm:test_resnet"], "distill", "changes the network"),
        ("labelled", False, ["train.fresh_classes=true"], "distill", "train.fresh_classes asks"),
        ("scenes", False, NO_DETECTOR, "distill", "there is no starting detector"),
    ],
)
def test_auto_chooses_and_says_why_in_one_line(make_spec, capsys, images, replay, overrides, mode, reason):
    assert DinoDataModule(make_spec(images, replay), overrides).spec.train.retention.mode == mode
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "Plan: " in line)
    assert f"Plan: mode {mode}, as " in line and reason in line
    assert (f"For a file that TAO loads, set {MODE} to distill" in line) == (mode == "exact")
    assert ("The labels of circle, square go unused" in line) == (mode == "exact" and images in ("labelled", "unseen"))


def test_an_add_on_trains_on_even_under_a_spec_that_asks_to_train_the_network(make_spec, sources):
    plan = DinoDataModule(make_spec("labelled"), [sources["extended"], NETWORK]).plan
    assert (plan.to_json()["mode"], plan.to_json()["continued_classes"]) == ("exact", [NEW_CLASS])


@pytest.mark.parametrize(
    ("images", "overrides"),
    [("circles", []), ("scenes", ["model.max_queries=10"]), ("labelled", ["train.fresh_classes=true"])],
)
def test_an_add_on_is_discarded_only_on_request(make_spec, sources, images, overrides):
    overrides = [sources["extended"], *overrides]
    with pytest.raises(DinoExtendError, match=f"would discard the add-on for triangle.*set {MODE} to distill"):
        DinoDataModule(make_spec(images), overrides)
    asked = DinoDataModule(make_spec(images, mode="distill"), overrides)
    assert "It has no add-on, and learns triangle again" in str(asked.plan)


def test_a_named_mode_is_kept_and_warned_of(make_spec, capsys):
    data = DinoDataModule(make_spec("alone", mode="distill"))
    data.make_targets()
    assert data.spec.train.retention.mode == "distill"
    said = capsys.readouterr().err
    assert "Plan: mode distill. The whole network trains" in said and "hardly show circle, square" in said


def test_a_class_that_the_spec_names_starts_as_a_remapped_one(make_spec, tmp_path):
    remapped = remap(DETECTOR, NEW_CLASS, output=tmp_path / "start.pth").output
    named, both = (
        DinoDataModule(make_spec("scenes"), [f"train.pretrained_model_path={path}"]).experiment
        for path in (DETECTOR, remapped)
    )
    assert named.classes == both.classes == [*OLD_CLASSES, NEW_CLASS]
    assert named.checkpoint.fingerprint == both.checkpoint.fingerprint == inspect(remapped).fingerprint
    assert "model.add_classes" in found(validate(make_spec("scenes"), [NO_NEW_CLASS]), "error")["unknown_class"]


@pytest.mark.parametrize(
    ("mode", "replaces", "message"),
    [
        ("distill", "{triangle: circle}", "applies only to an add-on's classes"),
        ("auto", "{circle: square}", "only an add-on's class can"),
        ("auto", "{triangle: circel}", "Did you mean 'circle'"),
    ],
)
def test_a_label_that_cannot_be_replaced_is_found_before_training(make_spec, mode, replaces, message):
    report = validate(make_spec("scenes", mode=mode), [f"model.class_replaces={replaces}"])
    assert message in found(report, "error")["class_replaces"]


def test_a_copy_of_the_backbone_that_may_not_train_is_refused(make_spec):
    report = validate(make_spec("alone", mode="exact", branch_depth="backbone"), ["model.train_backbone=false"])
    assert "Choose auto" in found(report, "error")["frozen_branch"]
    with pytest.raises(DinoExtendError, match="Choose auto"):
        DinoDataModule(make_spec("alone", branch_depth="backbone"), ["model.train_backbone=false"])


def test_train_freeze_reaches_the_add_ons_copy(make_spec):
    data = DinoDataModule(make_spec("alone", branch_depth="backbone"), ["train.freeze=[transformer.encoder]"])
    (add_on,) = DinoModule(data).detector.add_ons
    assert not any(weight.requires_grad for weight in add_on.encoder.parameters())
    assert all(weight.requires_grad for weight in add_on.pyramid.parameters())


@pytest.mark.slow
def test_a_run_without_retention_is_not_resumed_by_auto(make_spec):
    train(make_spec("alone", mode="off"))
    with pytest.raises(DinoExtendError, match="differs from this spec in its retention mode"):
        train(make_spec("alone"))


@pytest.mark.slow
def test_a_resumed_run_keeps_its_mode_and_its_depth(make_spec, tmp_path, capsys):
    named = make_spec("scenes", mode="exact", branch_depth="backbone")
    unbroken = train(named, [NETWORK, "train.num_epochs=2", f"results_dir={tmp_path / 'unbroken'}"])
    train(named, [NETWORK])
    capsys.readouterr()
    resumed = train(make_spec("scenes"), [NETWORK, "train.num_epochs=2"])  # for which a new run would take distill
    assert (resumed.mode, resumed.branch_depth) == ("exact", "backbone")
    assert "Plan: mode exact. " in capsys.readouterr().err
    assert not changed(unbroken.checkpoint, resumed.checkpoint)

    images = torch.randn(2, 3, 64, 64)
    old, new = load(DETECTOR), load(resumed.checkpoint)
    before, after = old(images), new(images)
    assert torch.equal(after.pred_logits[:, : before.pred_logits.shape[1], :2], before.pred_logits)
    assert not all(map(torch.equal, new.add_ons[0].backbone.parameters(), old.backbone.parameters()))


@pytest.mark.parametrize("mode", ["distill", "exact"])
@pytest.mark.parametrize("negatives", [True, False])
def test_replay_images_are_the_new_classs_negatives_but_for_those_held_out(make_spec, mode, negatives):
    data = DinoDataModule(make_spec("alone", True, mode=mode, replay_negatives=negatives))
    supervision, held_out = data.make_supervision(), data.experiment.held_out.paths()
    is_replay = np.array([path.parents[1].name == "replay" for path in supervision.images.paths()])
    assert len(held_out) == 6 and not set(held_out) & set(supervision.images.paths())
    assert supervision.exhaustive[is_replay, -1].sum() == 24 * negatives


@pytest.mark.parametrize(
    ("replay", "open_classes"), [(None, set()), ("labelled", set()), ("circles", {(0, 1)}), ("replay", {(1, 1)})]
)
def test_only_what_the_labels_of_replay_images_do_not_cover_is_distilled(make_spec, sources, replay, open_classes):
    spec = make_spec("alone", mode="distill", replay_sources=[sources[replay]] if replay else [])
    data = DinoDataModule(spec, ["dataset.batch_size=1"])
    distillation = data.retention.loss_options(Supervision.plain(data.experiment.train), data.teacher).distillation
    by_image = distillation.classes if distillation else {}
    assert {tuple(classes.tolist()) for classes in by_image.values()} == open_classes
    assert all(Path(path).parents[1].name == replay for path in by_image)


def test_distillation_is_zero_at_the_teacher_and_pulls_back_to_it(make_spec):
    data = DinoDataModule(make_spec("scenes", True, mode="distill"))
    student, options = (
        DinoModule(data).detector.eval(),
        data.retention.loss_options(data.make_supervision(), data.teacher),
    )
    batch = next(batch for batch in data.train_dataloader() if options.distillation.classes.keys() & set(batch.paths))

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
